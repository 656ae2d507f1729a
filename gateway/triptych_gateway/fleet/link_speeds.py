"""Measures the NIXL link between each pair of workers that may exchange tensors."""

from itertools import pairwise, product

from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych_gateway.fleet.replica import STAGES, Replica
from triptych_gateway.fleet.worker_client import WorkerClient

TIMEOUT_SECONDS = 30


async def measure_links(replicas: list[Replica]) -> list[pb.Link]:
    by_stage = [
        [replica for replica in replicas if replica.stage == stage and not replica.problem]
        for stage in STAGES
    ]
    pairs = [pair for sides in pairwise(by_stage) for pair in product(*sides)]
    # One at a time, so that they do not slow each other. A worker keeps its own stages' tensors.
    return [
        await _measure(source, target)
        for source, target in pairs
        if target.stage not in source.info.roles
    ]


async def _measure(source: Replica, target: Replica) -> pb.Link:
    link = pb.Link(source=source.status(), target=target.status())
    try:
        result = await WorkerClient.of(target).measure_link(source, TIMEOUT_SECONDS)
        link.transport = result.transport
        link.bytes_per_second = result.bytes_per_second
    except TriptychError as error:
        link.problem = str(error)
    return link
