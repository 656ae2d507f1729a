"""Checks the memory that a peer names for a transfer, and plans the copies that fill it."""

import hashlib
from typing import Any

import numpy as np

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.memory.pool import Pool


def check_destination(destination: pb.Destination, rows: int, row_bytes: int) -> None:
    # Damaged metadata can poison its agent's name for good, and NIXL accepts lengths that wrap.
    if hashlib.sha256(destination.agent_metadata).hexdigest() != destination.agent_metadata_sha256:
        raise InvalidRequest("destination.agent_metadata does not match its checksum")
    if destination.memory_kind not in (pb.MEMORY_KIND_DRAM, pb.MEMORY_KIND_VRAM):
        raise InvalidRequest("destination.memory_kind is not set")
    for descriptor in destination.descriptors:
        if (
            descriptor.length_bytes % row_bytes
            or descriptor.address + descriptor.length_bytes >= 2**64
        ):
            raise InvalidRequest(f"each descriptor must hold whole rows of {row_bytes} bytes")
    capacity = sum(descriptor.length_bytes for descriptor in destination.descriptors)
    if capacity != rows * row_bytes:
        raise InvalidRequest(f"the rows take {rows * row_bytes} bytes, but the room has {capacity}")


def plan_copies(pool: Pool, rows: list[int], destination: pb.Destination) -> tuple[Any, Any, Any]:
    """The sources, targets and lengths of the fewest copies that place the rows."""
    size = pool.row_bytes
    sources = np.array([pool.address_of(row) for row in rows], np.uint64)
    targets = np.array(
        [
            address
            for descriptor in destination.descriptors
            for address in range(
                descriptor.address, descriptor.address + descriptor.length_bytes, size
            )
        ],
        np.uint64,
    )
    breaks = (np.diff(sources) != size) | (np.diff(targets) != size)
    starts = np.flatnonzero(np.r_[True, breaks])
    lengths = np.diff(np.r_[starts, len(rows)]) * size
    return sources[starts], targets[starts], lengths.astype(np.uint64)
