"""Checks a running stack, through its gateway."""

from collections.abc import Iterable, Iterator

from triptych import v1 as pb
from triptych.client import DEFAULT_ADDRESS
from triptych.errors import TriptychError
from triptych.protocol.names import stage_name
from triptych_cli.connection import Connection
from triptych_cli.doctor.finding import Finding, Verdict

TCP_ADVICE = (
    "On one host, share the workers' PID and IPC namespaces and user, and show each all the GPUs. "
    "Between hosts, use RDMA."
)


def check_stack(connection: Connection) -> Iterator[Finding]:
    address = connection.gateway
    try:
        with connection.open(timeout=300) as client:
            status = client.status()
            links = client.measure_links()
    except TriptychError as error:
        # Checking the host alone is a fair use, so a local gateway need not be running.
        yield Verdict.WARN if address == DEFAULT_ADDRESS else Verdict.FAIL, str(error)
        return
    if status.ready:
        yield Verdict.OK, f"{address} serves {status.model}"
    else:
        yield Verdict.FAIL, f"{address} cannot serve: {status.problem}"
    for worker in status.workers:
        yield from judge_worker(worker)
    yield from judge_commits(status.workers)
    yield from map(_judge_link, links)
    if any("tcp" in link.transport for link in links):
        yield Verdict.WARN, f"TCP is the slowest transport. {TCP_ADVICE}"


def judge_worker(worker: pb.WorkerStatus) -> Iterator[Finding]:
    if not worker.healthy:
        yield Verdict.FAIL, f"{_name(worker)}: {worker.problem}"
        return
    yield Verdict.OK, f"{_name(worker)} runs on {worker.info.device}"
    if worker.role != pb.STAGE_ENCODER:
        title = "SGLang" if worker.info.backend == pb.BACKEND_SGLANG else "HF"
        reason = worker.info.backend_reason or "--backend names it"
        yield Verdict.OK, f"{_name(worker)} has the {title} back end: {reason}"
    for path in worker.info.fast_paths:
        if path.in_use:
            yield Verdict.OK, f"{_name(worker)} uses the {path.name}"
        else:
            yield Verdict.WARN, f"{_name(worker)} does without the {path.name}: {path.problem}"


def judge_commits(workers: Iterable[pb.WorkerStatus]) -> Iterator[Finding]:
    commits = sorted({worker.info.model.commit for worker in workers} - {""})
    if len(commits) == 1:
        yield Verdict.OK, f"the model is at commit {commits[0]}"
    elif commits:
        advice = "Give every service the same commit as its --revision"
        yield Verdict.WARN, f"the workers have loaded the commits {', '.join(commits)}. {advice}"


def _judge_link(link: pb.Link) -> Finding:
    pair = f"{_name(link.source)} -> {_name(link.target)}"
    if link.problem:
        return Verdict.FAIL, f"{pair}: {link.problem}"
    verdict = Verdict.WARN if "tcp" in link.transport else Verdict.OK
    return verdict, f"{pair}: {link.transport}, {link.bytes_per_second / 1e9:.2f} GB/s"


def _name(worker: pb.WorkerStatus) -> str:
    return f"{stage_name(worker.role)} {worker.address}"
