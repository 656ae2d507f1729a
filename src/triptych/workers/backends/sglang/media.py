"""Hands a prompt's embeddings to SGLang ready-made, in one way for every family and modality.

Its own processors would hash them again, and work out places and positions from the token ids. An
image token in the answer so far would then pass for another image.
"""

import hashlib
import secrets
from typing import Any

import torch
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput
from torch import Tensor

from triptych import v1 as pb
from triptych.models.family import Family
from triptych.protocol.prompts import image_identity
from triptych.protocol.ranges import total_count
from triptych.runner.plan import SequenceData
from triptych.workers.backends.interface import GenerationJob

READY = "triptych_inputs"


def image_data(
    job: GenerationJob, embeddings: Tensor | None, family: Family, skeleton: Any
) -> list[dict[str, Any]] | None:
    """Decode has no embeddings. But given only ids, it would misplace every later token."""
    if not (images := job.prompt.images):
        return None
    counts = [total_count(image.spans) for image in images]
    if embeddings is None:
        embeddings = torch.zeros(sum(counts), 1)
    items = list(map(_item, images, embeddings.split(counts)))
    token_ids = list(job.transcript.token_ids)
    inputs = MultimodalProcessorOutput(
        mm_items=items,
        input_ids=token_ids,
        padded_input_ids=MultimodalProcessorOutput.build_padded_input_ids(token_ids, items),
        im_token_id=family.images.token_id,
    )
    if (axes := family.position_axes) > 1:
        sequence = SequenceData(job.transcript, family.positions(skeleton, job.prompt))
        positions = [sequence.positions(axis, 0, len(sequence)) for axis in range(axes)]
        inputs.mrope_positions = torch.tensor(positions)
        inputs.mrope_position_delta = torch.tensor([[sequence.rope_delta]])
    return [{READY: inputs}]


def _item(image: pb.ImageLayout, embeddings: Tensor) -> MultimodalDataItem:
    """To the language model, video and audio are only embeddings at placeholders too."""
    item = MultimodalDataItem(
        modality=Modality.IMAGE,
        offsets=[(span.start, span.start + span.count - 1) for span in image.spans],
        precomputed_embeddings=embeddings,
    )
    # The prefix cache goes by this. An image without a key is to match no other.
    item.set_identity(hashlib.sha256(image_identity(image) or secrets.token_bytes()).digest())
    return item


class ReadyProcessor:
    """Takes the place of SGLang's processor for the family, and does nothing to the inputs."""

    prefer_tokenized_input = True

    def __init__(self) -> None:
        self.hash_executor = self

    async def process_mm_data_async(self, image_data: list[dict[str, Any]], **others: Any) -> Any:
        return image_data[0][READY]

    async def set_pad_values(self, items: Any) -> None:
        pass

    def finalize_cache_identities(self, inputs: Any) -> None:
        pass

    def clear_preprocess_cache(self) -> None:
        pass

    def shutdown(self) -> None:
        pass
