"""Checks the parts of a `Prompt` message that need no model, and hashes it."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence

from triptych import v1 as pb
from triptych.errors import ContextLengthExceeded, InvalidRequest
from triptych.protocol.block_keys import BlockKeys
from triptych.protocol.scopes import kv_scope


def check_token_ids(token_ids: Iterable[int], vocabulary_size: int) -> None:
    if (largest := max(token_ids, default=0)) >= vocabulary_size:
        raise InvalidRequest(f"token id {largest} is past the vocabulary of {vocabulary_size}")


def check_prompt_fits(tokens: int, context_tokens: int) -> None:
    """For a prompt that gets no answer, and so may fill the context."""
    if tokens > context_tokens:
        reason = f"it has {tokens} tokens, which is more than the context of {context_tokens}"
        raise ContextLengthExceeded(reason, context_tokens, tokens)


def check_can_score(prompt: pb.Prompt, sampling: pb.Sampling) -> None:
    if prompt.images and sampling.HasField("prompt_logprobs"):
        raise InvalidRequest("prompt_logprobs needs a prompt of text alone")


def prompt_digest(prompt: pb.Prompt, generated_token_ids: Sequence[int]) -> str:
    """Hash all that a KV cache is computed from: its scope, the images and the tokens."""
    scope_and_images = [kv_scope(prompt), *map(_describe, prompt.images)]
    digest = hashlib.sha256(repr(scope_and_images).encode())
    digest.update(array("I", [*prompt.token_ids, *generated_token_ids]))
    return digest.hexdigest()


def block_keys(prompt: pb.Prompt, block_size: int) -> BlockKeys:
    """Make the prefix-cache keys for a checked prompt, and for whatever answer follows it."""
    images = {image.spans[0].start: image_identity(image) for image in prompt.images}
    return BlockKeys(block_size, kv_scope(prompt), images)


def image_identity(image: pb.ImageLayout) -> bytes | None:
    """What a prefix cache knows an image by, or None if it is not to be cached."""
    return repr(_describe(image)).encode() if image.key else None


def _describe(image: pb.ImageLayout) -> object:
    grid = image.grid.temporal_patches, image.grid.height_patches, image.grid.width_patches
    spans = [(span.start, span.count) for span in image.spans]
    return image.key, image.modality, grid, image.grid.seconds_per_temporal_patch, spans


def check_image_tokens(count: int, capacity: int) -> None:
    if count > capacity:
        raise InvalidRequest(
            f"the images take {count} tokens, but the embedding pool holds {capacity} "
            "(--embedding-pool-tokens)"
        )
