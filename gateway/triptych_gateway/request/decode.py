"""The decode stage: has the rest of an answer generated, and streams it as it comes."""

from collections.abc import AsyncIterator

from triptych import v1 as pb
from triptych.rpc.tasks import first_of
from triptych_gateway.fleet.token_feed import FeedSubscription
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.outputs.answer import AnswerStream
from triptych_gateway.request.attempt import Attempt
from triptych_gateway.request.handoff import Handoff
from triptych_gateway.request.stats import RequestStats
from triptych_gateway.request.timings import ReportWork

Responses = AsyncIterator[pb.DecodeResponse]


async def decode(attempt: Attempt, answer: AnswerStream, handoff: Handoff) -> None:
    await _decode(attempt, answer, attempt.placement.choose_decode(handoff.source), handoff)


async def decode_from_cache(attempt: Attempt, answer: AnswerStream, worker: WorkerClient) -> None:
    """Without a hand-off: the worker reads the prompt's uncached tail itself."""
    await _decode(attempt, answer, worker, handoff=None)
    await answer.end()


async def _decode(
    attempt: Attempt, answer: AnswerStream, worker: WorkerClient, handoff: Handoff | None
) -> None:
    request = pb.DecodeRequest(
        request_id=attempt.stats.request_id,
        prompt=attempt.prompt,
        sampling=answer.sampling,
        generated_token_ids=answer.token_ids,
        handoff=handoff.to_message() if handoff else None,
    )
    # A feed carries no counts, and an answer that is stopped here never gets a last message.
    if not (answer.sampling.prediction and answer.has_stop_strings):
        request.feed_id = worker.session.feed.id
    try:
        with attempt.stats.stage("decode") as report_work, worker.session.feed.subscribe() as fed:
            request.feed_key = fed.key
            async with worker.decode(request) as responses:
                first = await _take_over(responses, handoff)
                attempt.request.admission.queued_tokens.release(len(attempt.prompt.token_ids))
                attempt.request.admission.turn.close()
                attempt.turns.reached_decode(answer, worker)
                attempt.on_progress()
                if first:
                    attempt.stats.record_cached(first.cached_tokens)
                    report_work(first.work_seconds)
                    counted = _counting_drafts(first, responses, attempt.stats)
                    await _stream(first, counted, fed, answer, report_work)
    finally:
        attempt.remember_cached(worker, answer, answer.token_ids)


async def _take_over(responses: Responses, handoff: Handoff | None) -> pb.DecodeResponse | None:
    """Waits for decode's first message, which shows that it has the KV blocks."""
    if handoff is None:
        return await anext(responses, None)
    async with handoff.source.session.cancel_if_lost():
        first = await anext(responses, None)
    handoff.release()
    # At a rendezvous both send the first token, and only prefill's copy has its logprobs.
    await handoff.prefilled.wait()
    return first


async def _counting_drafts(
    first: pb.DecodeResponse, rest: Responses, stats: RequestStats
) -> Responses:
    """Each message has the call's counts so far."""
    stats.record_drafts(before := first, pb.DecodeResponse())
    async for response in rest:
        stats.record_drafts(response, before)
        yield (before := response)


async def _stream(
    first: pb.DecodeResponse,
    rest: Responses,
    fed: FeedSubscription,
    answer: AnswerStream,
    report_work: ReportWork,
) -> None:
    """The tokens between the call's first and last messages come by the feed."""

    async def read_rest() -> None:
        while not answer.finish_reason and (response := await anext(rest, None)):
            if response.fed_token_ids:
                fed.catch_up(response.fed_token_ids)
            answer.extend(response.tokens)
            if answer.finish_reason:
                report_work(response.work_seconds)
        if not answer.has_stopped_early:
            await anext(rest, None)  # the call's end, so that the worker does not see a cancel

    answer.extend(first.tokens)
    if not answer.has_stopped_early:
        fed.start(answer.extend_by_ids)
        await first_of([read_rest(), fed.wait_until_unwanted()])
