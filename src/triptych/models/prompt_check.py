"""Checks a caller's `Prompt` message against the model that is to read it."""

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.checkpoint import Checkpoint
from triptych.models.family import Family
from triptych.protocol.prompts import check_token_ids
from triptych.protocol.ranges import positions_of, total_count


def check_prompt(prompt: pb.Prompt, checkpoint: Checkpoint) -> None:
    """Refuse a prompt that the model would misread."""
    if not prompt.token_ids:
        raise InvalidRequest("prompt.token_ids is empty")
    if len(prompt.token_ids) > checkpoint.context_tokens:
        raise InvalidRequest(f"the prompt is past the context of {checkpoint.context_tokens}")
    check_token_ids(prompt.token_ids, checkpoint.vocabulary_size)
    _check_spans(prompt, checkpoint.family)
    for number, image in enumerate(prompt.images, start=1):
        if not _fits(image, prompt, checkpoint.family):
            raise InvalidRequest(f"the grid of image {number} does not fit its spans")


def _check_spans(prompt: pb.Prompt, family: Family) -> None:
    own_ids = [family.encoder(image.modality).token_id for image in prompt.images]
    placeholder_ids = {*family.image_token_ids, *own_ids}
    found = [(at, token) for at, token in enumerate(prompt.token_ids) if token in placeholder_ids]
    claimed = (
        (at, token)
        for image, token in zip(prompt.images, own_ids, strict=True)
        for at in positions_of(image.spans)
    )
    count = sum(total_count(image.spans) for image in prompt.images)
    if count != len(found) or list(claimed) != found:
        raise InvalidRequest(
            "the spans in prompt.images must cover the prompt's image placeholders exactly and "
            "in order"
        )


def _fits(image: pb.ImageLayout, prompt: pb.Prompt, family: Family) -> bool:
    if not image.spans or not all(span.count for span in image.spans):
        return False
    return family.encoder(image.modality).fits(image, prompt.token_ids)
