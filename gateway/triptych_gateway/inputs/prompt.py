"""Builds the prompt: the chat template, with each image expanded to its placeholders."""

from collections.abc import Sequence
from pathlib import Path

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.loader import LoadedImage
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.ranges import ranges_of
from triptych_gateway.inputs.template import ChatTemplate


class PromptBuilder:
    """Its methods block, so call them off the event loop."""

    def __init__(self, checkpoint: Checkpoint, template: Path | None = None) -> None:
        tokenizer = checkpoint.family.processor.tokenizer
        self._template = ChatTemplate(checkpoint, template)
        self._placeholder = checkpoint.family.image_token_id
        self._context_tokens = checkpoint.context_tokens
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        bos = tokenizer.bos_token_id
        self._opening = [bos] if tokenizer.encode("")[:1] == [bos] else []

    def images(self, messages: Sequence[pb.Message]) -> list[pb.Image]:
        """Call this first. Tokenising megabytes takes seconds, so it refuses what cannot fit."""
        if not messages:
            raise InvalidRequest("messages is empty")
        context = self._context_tokens
        if len(messages) > context or sum(len(each.parts) for each in messages) > context:
            raise InvalidRequest(f"so many parts cannot fit in the context of {context} tokens")
        parts = [part for message in messages for part in message.parts]
        if (characters := sum(len(part.text) for part in parts)) > context * self._longest_token:
            raise InvalidRequest(
                f"{characters} characters cannot fit in the context of {context} tokens"
            )
        return [part.image for part in parts if part.HasField("image")]

    def build(self, messages: Sequence[pb.Message], images: Sequence[LoadedImage]) -> pb.Prompt:
        template_ids = self._template.token_ids(messages)
        # The processor adds a BOS that the template did not write; the tokenizer alone does not.
        if template_ids[:1] != self._opening:
            template_ids = self._opening + template_ids
        if (found := template_ids.count(self._placeholder)) != len(images):
            raise InvalidRequest(
                f"the model's chat template places {found} of the {len(images)} images; "
                "it may take images in user messages only"
            )
        token_ids: list[int] = []
        layouts: list[pb.ImageLayout] = []
        for token_id in template_ids:
            if token_id != self._placeholder:
                token_ids.append(token_id)
                continue
            image, key = images[len(layouts)].expansion, images[len(layouts)].key
            numbered = enumerate(image.token_ids, start=len(token_ids))
            spans = ranges_of(at for at, token in numbered if token == self._placeholder)
            layouts.append(pb.ImageLayout(spans=spans, grid=image.grid, key=key))
            token_ids += image.token_ids
        return pb.Prompt(token_ids=token_ids, images=layouts)
