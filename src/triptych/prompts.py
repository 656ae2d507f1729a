"""Reads and checks the `Prompt` and `Sampling` messages."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from triptych import v1 as pb
from triptych.engine.prefix import BlockKeys
from triptych.errors import InvalidRequest
from triptych.formats import check_format
from triptych.models.checkpoint import Checkpoint
from triptych.ranges import positions_of, total_count
from triptych.sampling import Sampling
from triptych.serving.settings import Limits


def complete_sampling(
    message: pb.Sampling,
    checkpoint: Checkpoint,
    prompt_tokens: int,
    context_tokens: int,
    limits: Limits,
) -> pb.Sampling:
    """Check a caller's sampling, and fill in the defaults and the seed."""
    for name in ("logit_bias", "stop_token_ids"):
        token_ids = getattr(message, name)
        if len(token_ids) > limits.max_listed_tokens:
            raise InvalidRequest(
                f"{name} has {len(token_ids)} entries, over the limit of "
                f"{limits.max_listed_tokens} (--max-listed-tokens)"
            )
        check_token_ids(token_ids, checkpoint.vocabulary_size)
    if message.logprobs > limits.max_logprobs:
        raise InvalidRequest(
            f"{message.logprobs} logprobs for each token are over the limit of "
            f"{limits.max_logprobs} (--max-logprobs)"
        )
    check_format(message, limits)
    chosen = checkpoint.sampling_defaults | _chosen(message)
    complete = pb.Sampling(**asdict(Sampling.resolve(chosen, prompt_tokens, context_tokens)))
    if message.HasField("format"):
        complete.format.CopyFrom(message.format)
    return complete


def read_sampling(complete: pb.Sampling) -> Sampling:
    return Sampling(**_chosen(complete))


def _chosen(message: pb.Sampling) -> dict[str, Any]:
    chosen = {field.name: value for field, value in message.ListFields() if field.name != "format"}
    return chosen | {
        "logit_bias": dict(message.logit_bias),
        "stop_token_ids": frozenset(message.stop_token_ids),
    }


def check_token_ids(token_ids: Iterable[int], vocabulary_size: int) -> None:
    if (largest := max(token_ids, default=0)) >= vocabulary_size:
        raise InvalidRequest(f"token id {largest} is past the vocabulary of {vocabulary_size}")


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
        if not (image.spans and all(span.count for span in image.spans)) or not family.fits(
            image, prompt.token_ids
        ):
            raise InvalidRequest(f"the grid of image {number} does not fit its spans")


def prompt_digest(prompt: pb.Prompt, generated_token_ids: Sequence[int]) -> str:
    """Identifies what a KV cache was computed from."""
    digest = hashlib.sha256(repr([prompt.cache_salt, *map(_describe, prompt.images)]).encode())
    digest.update(array("I", [*prompt.token_ids, *generated_token_ids]))
    return digest.hexdigest()


def block_keys(prompt: pb.Prompt, block_size: int) -> BlockKeys:
    """For a checked prompt, and whatever answer follows it."""
    images = {
        image.spans[0].start: repr(_describe(image)).encode() if image.key else None
        for image in prompt.images
    }
    return BlockKeys(block_size, prompt.cache_salt, images)


def _describe(image: pb.ImageLayout) -> object:
    grid = image.grid.temporal_patches, image.grid.height_patches, image.grid.width_patches
    return image.key, grid, [(span.start, span.count) for span in image.spans]


def check_image_tokens(count: int, capacity: int) -> None:
    if count > capacity:
        raise InvalidRequest(
            f"the images take {count} tokens, but the embedding pool holds {capacity} "
            "(--embedding-pool-tokens)"
        )
