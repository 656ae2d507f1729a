"""Works out what a request needs of its workers."""

import asyncio
from collections.abc import Sequence

from triptych import v1 as pb
from triptych.media.embedding_files import is_safetensors
from triptych.media.loaded import LoadedImage, is_plain
from triptych.media.pictures import was_misread_by_first_release
from triptych.protocol.prompts import clip_modalities
from triptych.settings import Limits
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.fleet.groups import LANGUAGE_STAGES
from triptych_gateway.fleet.needs import WorkerNeeds
from triptych_gateway.request.generation import PreparedRequest


async def needs_of_request(request: PreparedRequest, fleet: Fleet, limits: Limits) -> WorkerNeeds:
    sampling = request.samplings[0]
    changed_stages = await _changed_encoder(request.images, fleet, limits)
    # The first release draws otherwise from a seed, enforces less of a schema, and refuses top_p 0.
    if request.is_seeded or sampling.HasField("format") or not sampling.top_p:
        changed_stages |= frozenset(LANGUAGE_STAGES)
    return WorkerNeeds(
        encoder=bool(request.images),
        context_tokens=request.context_tokens,
        modalities=clip_modalities(request.prompt),
        has_pages_or_options=not all(is_plain(each.image) for each in request.images),
        has_answer_structure=sampling.format.HasField("structure"),
        changed_stages=changed_stages,
    )


def needs_of_export(image: LoadedImage) -> WorkerNeeds:
    modality = image.expansion.modality
    return WorkerNeeds(
        encoder=True,
        modalities=frozenset([modality] if modality else []),
        has_pages_or_options=not is_plain(image.image),
        # The first release's files name their weights by a sample only.
        changed_stages=frozenset([pb.STAGE_ENCODER]),
    )


async def _changed_encoder(
    images: Sequence[LoadedImage], fleet: Fleet, limits: Limits
) -> frozenset["pb.Stage.ValueType"]:
    """The encoder's stage, if the first release reads one of the images to other pixels."""

    def is_read_otherwise(image: LoadedImage) -> bool:
        if not is_plain(image.image) or is_safetensors(image.file) or image.reduction > 1:
            return True
        return was_misread_by_first_release(image.file, limits)

    # Only during an upgrade is it worth opening each file again.
    is_upgrading = images and fleet.has_first_release(pb.STAGE_ENCODER)
    if is_upgrading and await asyncio.to_thread(any, map(is_read_otherwise, images)):
        return frozenset([pb.STAGE_ENCODER])
    return frozenset()
