"""Finds the work that a request can skip, because a worker has it cached."""

from triptych import v1 as pb
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.request.attempt import Attempt


async def find_cached_conversation(attempt: Attempt) -> WorkerClient | None:
    """A decode worker that lacks only a short tail of text, and so needs no prefill."""
    if not _may_trust_caches(attempt):
        return None
    decode = attempt.placement.choose_decode()
    return decode if await _lacks_only_a_tail(decode, attempt.prompt) else None


async def find_cached_sibling(attempt: Attempt) -> WorkerClient | None:
    """The decode worker that has the prompt from another of the request's answers."""
    decode = attempt.turns.first_decode
    if decode is None or not _may_trust_caches(attempt):
        return None
    return decode if await _lacks_only_a_tail(decode, attempt.prompt) else None


async def find_uncached_images(attempt: Attempt, prefill: WorkerClient) -> list[int]:
    """The indices of the images that do not lie inside the prefill worker's cached prefix."""
    cached = 0
    if attempt.prompt.images and _may_trust_caches(attempt):
        cached = await prefill.count_cached(attempt.prompt)
    return _images_past(cached, attempt.prompt)


async def _lacks_only_a_tail(decode: WorkerClient, prompt: pb.Prompt) -> bool:
    longest_tail = decode.capabilities.max_tail_tokens
    cached = await decode.count_cached(prompt) if longest_tail else 0
    tail = len(prompt.token_ids) - cached
    is_short = tail <= min(longest_tail, 2 * cached)
    return is_short and not _images_past(cached, prompt)


def _may_trust_caches(attempt: Attempt) -> bool:
    """What a worker had cached may be gone when it is needed, so a retry takes no shortcut.

    Workers that meet at a rendezvous look into their caches only once they have the whole request.
    """
    scores_prompt = attempt.answers[0].sampling.HasField("prompt_logprobs")
    return attempt.is_first and not (attempt.meets_at_rendezvous or scores_prompt)


def _images_past(tokens: int, prompt: pb.Prompt) -> list[int]:
    last_spans = [image.spans[-1] for image in prompt.images]
    return [index for index, span in enumerate(last_spans) if span.start + span.count > tokens]
