"""Reads SGLang's load snapshots, of which each data-parallel scheduler has one."""

from typing import Any, NamedTuple

from triptych import v1 as pb
from triptych.workers.backends.backlog import EngineLoad


class DecodeTotals(NamedTuple):
    """What SGLang's decode steps add up to since its start."""

    steps: int
    tokens: float
    seconds: float


def load_message(snapshots: list[Any], page_size: int, preemptions: int) -> pb.Load:
    decode = _decode_totals(snapshots)
    kv = pb.PoolUsage(
        name="kv",
        used_rows=-(-sum(each.num_used_tokens for each in snapshots) // page_size),
        total_rows=sum(each.max_total_num_tokens for each in snapshots) // page_size,
    )
    return pb.Load(
        batches=decode.steps + sum(each.total_prefill_steps for each in snapshots),
        preemptions=preemptions,
        work=pb.Work(prefill_seconds=_prompt_seconds(snapshots), decode_seconds=decode.seconds),
        pools=[kv] if kv.total_rows else [],
    )


def engine_load(snapshots: list[Any]) -> EngineLoad:
    decode = _decode_totals(snapshots)
    return EngineLoad(
        # This leaves out the prompts for which decode has no blocks yet.
        waiting_prompt_tokens=sum(each.num_waiting_uncached_tokens for each in snapshots),
        waiting_answers=sum(map(_waiting_answers, snapshots)),
        running_answers=sum(each.num_running_reqs for each in snapshots),
        fullness=max(map(_fullness, snapshots), default=0),
        prompt_tokens=sum(each.total_prefill_uncached_tokens for each in snapshots),
        prompt_seconds=_prompt_seconds(snapshots),
        answer_tokens=decode.tokens,
        answer_seconds=decode.seconds,
    )


def _waiting_answers(snapshot: Any) -> float:
    queues = snapshot.disaggregation
    if queues.mode != "decode":  # prompts queue for a place beside the answers, if that is full
        return float(snapshot.num_waiting_reqs * _fullness(snapshot))
    has_kv = snapshot.queues.waiting + queues.decode_retracted_queue_reqs
    return float(has_kv + snapshot.queues.prealloc_ready * _answers_share(snapshot))


def _fullness(snapshot: Any) -> float:
    batch = snapshot.num_running_reqs / max(1, snapshot.max_running_requests)
    return float(max(batch, snapshot.token_usage * _answers_share(snapshot)))


def _answers_share(snapshot: Any) -> float:
    """Decode gives a request its blocks before its prefill. Those wait for the other stage."""
    running = snapshot.num_running_reqs
    return float(running / max(1, running + snapshot.disaggregation.decode_transfer_queue_reqs))


def _prompt_seconds(snapshots: list[Any]) -> float:
    return float(sum(each.total_prefill_busy_us for each in snapshots) / 1e6)


def _decode_totals(snapshots: list[Any]) -> DecodeTotals:
    moments = [each.decode_moments for each in snapshots if each.decode_moments]
    return DecodeTotals(
        steps=sum(int(steps) for steps, *_ in moments),
        tokens=sum(batch_sizes for _, batch_sizes, *_ in moments),
        seconds=sum(microseconds for _, _, microseconds, *_ in moments) / 1e6,
    )
