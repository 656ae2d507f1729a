"""Writes an image's embeddings as the file that `media.embedding_files` reads."""

import math

import torch
from safetensors.torch import save

from triptych.media.embedding_files import file_metadata
from triptych.media.expansion import Expansion
from triptych.memory.pool import Pool
from triptych.models.checkpoint import Checkpoint


def export_file(pool: Pool, rows: list[int], expansion: Expansion, checkpoint: Checkpoint) -> bytes:
    shapes = pool.row_shapes
    widths = [math.prod(shape) for shape in shapes.values()]
    columns = pool.rows[rows].cpu().split(widths, dim=1)
    tensors = {
        name: values.reshape(len(rows), *shape).clone(memory_format=torch.contiguous_format)
        for (name, shape), values in zip(shapes.items(), columns, strict=True)
    }
    if (name := checkpoint.family.grid_name) and not expansion.modality:
        tensors[name] = torch.tensor(expansion.stored_grid)
    digests = checkpoint.weights_digest, checkpoint.whole_weights_digest
    return save(tensors, file_metadata(expansion, *digests))
