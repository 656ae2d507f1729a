"""The prefill stage: has the prompt read, and gives its first token or its pooled values."""

from collections.abc import Sequence

from triptych import v1 as pb
from triptych_gateway.fleet.worker_client import WorkerClient
from triptych_gateway.outputs.answer import AnswerStream
from triptych_gateway.request.attempt import Attempt
from triptych_gateway.request.encode import Encoding
from triptych_gateway.request.handoff import Handoff


async def prefill(
    attempt: Attempt, answer: AnswerStream, encoding: Encoding, handoff: Handoff
) -> None:
    """After a failover, the answer so far is read along with the prompt."""
    with attempt.stats.stage("prefill") as report_work:
        async with encoding.read() as images:
            request = pb.PrefillRequest(
                request_id=attempt.stats.request_id,
                holder_id=handoff.holder_id,
                rendezvous=handoff.rendezvous,
                prompt=attempt.prompt,
                images=images,
                sampling=answer.sampling,
                generated_token_ids=answer.token_ids,
            )
            attempt.remember_cached(handoff.source, answer)
            reply = await handoff.source.prefill(request)
        report_work(reply.work_seconds)
    if reply.handoff.HasField("ticket"):
        # Once its client has a token, no other model can take the answer over.
        attempt.placement.check_can_decode()
        handoff.ticket = reply.handoff.ticket
    attempt.stats.record_cached(reply.cached_tokens)
    if answer.sampling.HasField("prompt_logprobs") and not answer.token_ids:
        answer.prompt_tokens = [pb.Token(id=attempt.prompt.token_ids[0]), *reply.prompt_tokens]
    answer.extend([reply.token])
    handoff.prefilled.set()


async def pool(attempt: Attempt, encoding: Encoding, worker: WorkerClient) -> Sequence[float]:
    [answer] = attempt.answers
    await encoding.has_tickets.wait()
    with attempt.stats.stage("prefill") as report_work:
        async with encoding.read() as images:
            attempt.remember_cached(worker, answer)
            request_id = attempt.stats.request_id
            reply = await worker.pool(
                pb.PoolRequest(request_id=request_id, prompt=attempt.prompt, images=images)
            )
        report_work(reply.work_seconds)
    attempt.stats.record_cached(reply.cached_tokens)
    return reply.values
