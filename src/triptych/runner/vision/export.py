"""Writes an image's embeddings as the file that `multimodal.embeddings` reads."""

import math

import torch
from safetensors.torch import save

from triptych.memory.pool import Pool
from triptych.models.checkpoint import Checkpoint
from triptych.models.encoders.placeholders import Placeholders
from triptych.multimodal.embeddings import file_metadata


def export_file(
    pool: Pool, rows: list[int], placeholders: Placeholders, checkpoint: Checkpoint
) -> bytes:
    shapes = pool.row_shapes
    widths = [math.prod(shape) for shape in shapes.values()]
    columns = pool.rows[rows].cpu().split(widths, dim=1)
    tensors = {
        name: values.reshape(len(rows), *shape).clone(memory_format=torch.contiguous_format)
        for (name, shape), values in zip(shapes.items(), columns, strict=True)
    }
    if name := checkpoint.family.encoder(placeholders.modality).grid_name:
        tensors[name] = torch.tensor(placeholders.stored_grid)
    digests = checkpoint.weights_digest, checkpoint.whole_weights_digest
    return save(tensors, file_metadata(placeholders, *digests))
