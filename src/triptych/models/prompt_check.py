"""Checks a caller's `Prompt` message against the model that is to read it."""

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.prompts import check_token_ids
from triptych.protocol.ranges import positions_of, total_count


def check_prompt(prompt: pb.Prompt, checkpoint: Checkpoint) -> None:
    """Refuse a prompt that the model would misread."""
    if not prompt.token_ids:
        raise InvalidRequest("prompt.token_ids is empty")
    if len(prompt.token_ids) > checkpoint.context_tokens:
        raise InvalidRequest(f"the prompt is past the context of {checkpoint.context_tokens}")
    check_token_ids(prompt.token_ids, checkpoint.vocabulary_size)
    family = checkpoint.family
    image_token_id = family.image_token_id
    placeholders = [at for at, token in enumerate(prompt.token_ids) if token == image_token_id]
    spans = [span for image in prompt.images for span in image.spans]
    if total_count(spans) != len(placeholders) or positions_of(spans) != placeholders:
        raise InvalidRequest(
            "the spans in prompt.images must cover the prompt's image placeholders exactly and "
            "in order"
        )
    for number, image in enumerate(prompt.images, start=1):
        has_tokens = image.spans and all(span.count for span in image.spans)
        if not has_tokens or not family.fits(image, prompt.token_ids):
            raise InvalidRequest(f"the grid of image {number} does not fit its spans")
