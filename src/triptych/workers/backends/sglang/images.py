"""Describes a prompt's images to SGLang, so that it works nothing out from token ids.

It would take an image token in the answer so far for another image.
"""

from typing import Any

import torch
from torch import Tensor

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.family import Family
from triptych.protocol.prompts import extra_modalities
from triptych.runner.plan import SequenceData
from triptych.workers.backends.interface import GenerationJob


def check_only_images(prompt: pb.Prompt) -> None:
    if extra_modalities(prompt):
        raise InvalidRequest("the SGLang back end takes no video or audio; use --backend hf")


def image_data(
    job: GenerationJob, embeddings: Tensor, family: Family, skeleton: Any
) -> list[dict[str, Any]] | None:
    if not job.prompt.images:
        return None
    grids = [image.grid for image in job.prompt.images]
    spans = [span for image in job.prompt.images for span in image.spans]
    sequence = SequenceData(job.transcript, family.positions(skeleton, job.prompt))
    axes = range(len(sequence.prompt_positions))
    all_images = {
        "format": "processor_output",
        "precomputed_embeddings": embeddings,
        "image_grid_thw": torch.tensor(
            [(grid.temporal_patches, grid.height_patches, grid.width_patches) for grid in grids]
        ),
        "offsets": [(span.start, span.start + span.count - 1) for span in spans],
        "mrope_positions": [sequence.positions(axis, 0, len(sequence)) for axis in axes],
        "mrope_position_delta": [sequence.rope_delta],
    }
    return [all_images]
