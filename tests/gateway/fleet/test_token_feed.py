"""A step's tokens travel in one message, which may race with each answer's own call."""

import asyncio

import pytest

from tests.support.by_hand import ByHand
from tests.support.stack import eventually, paused, refused, running_stack
from triptych import TriptychError, message
from triptych import v1 as pb
from triptych_decode.feeds import Feed
from triptych_gateway.fleet.token_feed import FeedSubscription
from triptych_gateway.outputs.answer import AnswerStream

LONG = {"max_tokens": 60, "min_tokens": 60, "temperature": 0}
LETTERS = {"temperature": 1, "seed": 5, "logit_bias": dict.fromkeys(range(64, 90), 100)}


@pytest.fixture
def feed_messages(monkeypatch):
    async def next_message(feed, original=Feed.next_message):
        messages.append(await original(feed))
        return messages[-1]

    messages = []
    monkeypatch.setattr(Feed, "next_message", next_message)
    return messages


async def alone(stack, question, **options):
    """With logprobs, an answer's tokens all travel in its own call."""
    return await stack.client.generate(question, logprobs=0, **options)


async def test_many_answers_share_each_message(stack, feed_messages):
    questions = [f"Question {at}?" for at in range(8)]
    expected = [await alone(stack, each, **LONG) for each in questions]
    assert not feed_messages
    steps = stack.decode.describe().load.batches
    with paused(stack.decode.device.thread):
        asking = asyncio.gather(*(stack.client.generate(each, **LONG) for each in questions))
        await eventually(lambda: stack.decode.describe().load.active_requests == 8)
    answers = await asking
    assert [(each.token_ids, each.text) for each in answers] == [
        (each.token_ids, each.text) for each in expected
    ]
    assert len(feed_messages) <= stack.decode.describe().load.batches - steps
    assert max(len(each.keys) for each in feed_messages) == 8


@pytest.mark.parametrize("delivered", [0, 1, 7, 100])
@pytest.mark.parametrize("stop_at", [None, 5, 20, 36])
async def test_the_last_message_may_overtake_the_feed(stack, monkeypatch, delivered, stop_at):
    def receive(fed, token_ids, original=FeedSubscription.receive):
        original(fed, token_ids[: max(0, delivered - fed._received)])

    text = (await alone(stack, "Hi", max_tokens=40, **LETTERS)).text
    options = LETTERS | {"max_tokens": 40, "stop": [text[stop_at:][:3]] if stop_at else []}
    expected = await alone(stack, "Hi", **options)
    monkeypatch.setattr(FeedSubscription, "receive", receive)
    answer = await stack.client.generate("Hi", **options)
    assert (answer.text, answer.token_ids) == (expected.text, expected.token_ids)
    assert answer.finish_reason == expected.finish_reason == ("stop" if stop_at else "length")


def test_the_feed_may_overtake_the_first_message():
    def take(token_ids):
        taken.extend(token_ids)
        return True

    fed, taken = FeedSubscription(0), []
    fed.receive([1, 2])
    fed.start(take)
    fed.receive([3])
    fed.catch_up([1, 2, 3, 4, 5])
    fed.receive([4])
    assert taken == [1, 2, 3, 4, 5]


async def test_an_error_in_one_answer_spares_the_feed(stack, monkeypatch):
    def extend_by_ids(answer, token_ids, original=AnswerStream.extend_by_ids):
        if answer.sampling.seed == 13:
            raise TriptychError("a fault in one answer")
        return original(answer, token_ids)

    monkeypatch.setattr(AnswerStream, "extend_by_ids", extend_by_ids)
    [replica] = [each for each in stack.gateway.fleet.replicas() if each.stage == pb.STAGE_DECODE]
    session = replica.session
    asking = [stack.client.generate("Hi", seed=seed, **LONG) for seed in (13, 14)]
    error, answer = await asyncio.gather(*asking, return_exceptions=True)
    assert ("a fault in one answer" in str(error), len(answer.token_ids)) == (True, 60)
    assert not session.has_ended


async def test_a_feed_by_hand(stack):
    expected = await alone(stack, "Hi", **LONG)
    decode, request = stack.stub("decode"), pb.FeedRequest(feed_id="a name of some length")
    feed = decode.Feed(request)
    assert await feed.read() == pb.FeedResponse()
    for bad in (request, pb.FeedRequest(feed_id="short")):
        with refused("INVALID_ARGUMENT", "feed_id"):
            await decode.Feed(bad).read()
    async with ByHand(stack, [message("user", "Hi")], **LONG) as walk:
        call = await walk.decode_request()
        call.feed_id, call.feed_key = request.feed_id, 7
        first, last = [each async for each in decode.Decode(call)]
    token_ids = [*(each.id for each in first.tokens), *last.fed_token_ids, last.tokens[0].id]
    assert token_ids == expected.token_ids[1:]
    fed = await feed.read()
    assert (fed.keys, fed.token_ids) == ([7], last.fed_token_ids[: fed.counts[0]])
    feed.cancel()


@pytest.mark.parametrize("stop_at", [None, 20])
async def test_fast_steps_share_a_message_and_change_no_answer(stack, feed_messages, stop_at):
    text = (await alone(stack, "Hi", max_tokens=40, **LETTERS)).text
    options = LETTERS | {"max_tokens": 40, "stop": [text[stop_at:][:3]] if stop_at else []}
    expected = await alone(stack, "Hi", **options)
    async with running_stack(stack.model, stream_interval_seconds=1) as ours:
        answer = await ours.client.generate("Hi", **options)
        await ours.assert_nothing_held()
    assert (answer.text, answer.token_ids) == (expected.text, expected.token_ids)
    assert len(feed_messages) < 10
