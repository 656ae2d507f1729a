"""Describes a pool's tensors in tickets."""

import torch

from triptych import v1 as pb
from triptych.memory.pool import Pool

DATA_TYPES = {
    torch.float32: pb.DATA_TYPE_FLOAT32,
    torch.float16: pb.DATA_TYPE_FLOAT16,
    torch.bfloat16: pb.DATA_TYPE_BFLOAT16,
}


def tensor_specs(pool: Pool, rows: int) -> list[pb.TensorSpec]:
    return [
        pb.TensorSpec(name=name, dtype=DATA_TYPES[pool.rows.dtype], shape=[rows, *shape])
        for name, shape in pool.row_shapes.items()
    ]


def ticket_rows(ticket: pb.Ticket) -> int:
    """How many rows a ticket covers: the first dimension of its tensors, or 0 if it has none."""
    return next((rows for tensor in ticket.tensors for rows in tensor.shape), 0)
