"""Writes an image's embeddings as the file that `multimodal.embeddings` reads."""

import math

import torch
from safetensors.torch import save

from triptych.memory.pool import Pool
from triptych.models.checkpoint import Checkpoint
from triptych.models.digests import with_adapter
from triptych.multimodal.embeddings import file_metadata
from triptych.multimodal.item import Units


def export_file(pool: Pool, rows: list[int], units: Units, checkpoint: Checkpoint) -> bytes:
    shapes, placeholders = pool.row_shapes, units.item.placeholders
    widths = [math.prod(shape) for shape in shapes.values()]
    columns = pool.rows[rows].cpu().split(widths, dim=1)
    tensors = {
        name: values.reshape(len(rows), *shape).clone(memory_format=torch.contiguous_format)
        for (name, shape), values in zip(shapes.items(), columns, strict=True)
    }
    if name := checkpoint.family.encoder(placeholders.modality).grid_name:
        tensors[name] = torch.tensor(placeholders.stored_grid)
    of_base = checkpoint.weights_digest, checkpoint.whole_weights_digest
    digests = (with_adapter(each, units.encoder_digest) for each in of_base)
    return save(tensors, file_metadata(placeholders, *digests))
