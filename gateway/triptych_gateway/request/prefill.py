"""The prefill stage: has the prompt read, and streams the first token."""

from triptych import v1 as pb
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
    answer.extend([reply.token])
    handoff.prefilled.set()
