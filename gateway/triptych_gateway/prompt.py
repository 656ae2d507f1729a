"""Builds the prompt: the chat template, with each image expanded to its placeholders."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.media.pictures import load_picture
from triptych.media.sources import blaming_image, check_image_count, image_bytes
from triptych.models.checkpoint import Checkpoint
from triptych.models.family import Expansion
from triptych.ranges import ranges_of
from triptych.serving.settings import Limits

ROLES = {pb.ROLE_SYSTEM: "system", pb.ROLE_USER: "user", pb.ROLE_ASSISTANT: "assistant"}


class PromptBuilder:
    """Its methods block, so call them off the event loop."""

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        self._family = checkpoint.family
        self._limits = limits
        self._tokenizer = self._family.processor.tokenizer
        self._template = self._family.processor.chat_template or self._tokenizer.chat_template
        if not self._template:
            raise StartupError(f"{checkpoint.name} has no chat template")
        self._context_tokens = checkpoint.context_tokens
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        bos = self._tokenizer.bos_token_id
        self._opening = [bos] if self._tokenizer.encode("")[:1] == [bos] else []

    def read_images(self, messages: Sequence[pb.Message]) -> list[tuple[pb.Image, Expansion]]:
        """Each image as its bytes, and what stands for it in the prompt."""
        images = [part.image for each in messages for part in each.parts if part.HasField("image")]
        check_image_count(len(images), self._limits)
        read = []
        for index, image in enumerate(images):
            with blaming_image(index):
                data = image_bytes(image, self._limits)
                # Decoded in full, so that a damaged file is refused before it waits in a queue.
                size = load_picture(data, self._limits).size
                expansion = self._family.expand(*size, image.detail == pb.IMAGE_DETAIL_LOW)
            read.append((pb.Image(data=data, detail=image.detail), expansion))
        return read

    def build(self, messages: Sequence[pb.Message], expansions: list[Expansion]) -> pb.Prompt:
        placeholder = self._family.image_token_id
        template_ids = self._apply_template(messages)
        if (found := template_ids.count(placeholder)) != len(expansions):
            raise InvalidRequest(
                f"the model's chat template places {found} of the {len(expansions)} images; "
                "it may take images in user messages only"
            )
        token_ids: list[int] = []
        layouts: list[pb.ImageLayout] = []
        for token_id in template_ids:
            if token_id != placeholder:
                token_ids.append(token_id)
                continue
            image = expansions[len(layouts)]
            numbered = enumerate(image.token_ids, start=len(token_ids))
            spans = ranges_of(at for at, token in numbered if token == placeholder)
            layouts.append(pb.ImageLayout(spans=spans, grid=image.grid))
            token_ids += image.token_ids
        return pb.Prompt(token_ids=token_ids, images=layouts)

    def _apply_template(self, messages: Sequence[pb.Message]) -> list[int]:
        if not messages:
            raise InvalidRequest("messages is empty")
        self._refuse_hopeless(messages)
        conversation = [_turn(index, message) for index, message in enumerate(messages)]
        try:
            token_ids: list[int] = self._tokenizer.apply_chat_template(
                conversation,
                chat_template=self._template,
                add_generation_prompt=True,
                sanitize_control_tokens=True,  # a typed "<image>" stays text
                return_dict=False,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidRequest(f"the model's chat template refuses this: {error}") from None
        # The processor adds a BOS that the template did not write; the tokenizer alone does not.
        return token_ids if token_ids[:1] == self._opening else self._opening + token_ids

    def _refuse_hopeless(self, messages: Sequence[pb.Message]) -> None:
        """Tokenising megabytes takes seconds, so first rule out what could never fit."""
        characters = sum(len(part.text) for message in messages for part in message.parts)
        if max(len(messages), characters // self._longest_token) > self._context_tokens:
            raise InvalidRequest(
                f"{characters} characters in {len(messages)} messages cannot fit in the context "
                f"of {self._context_tokens} tokens"
            )


def _turn(index: int, message: pb.Message) -> dict[str, Any]:
    if message.role not in ROLES:
        raise InvalidRequest(f"message {index + 1} has no known role")
    if not message.parts or not all(part.WhichOneof("content") for part in message.parts):
        raise InvalidRequest(f"message {index + 1} needs parts, each with text or an image")
    content = [
        {"type": "image"} if part.HasField("image") else {"type": "text", "text": part.text}
        for part in message.parts
    ]
    return {"role": ROLES[message.role], "content": content}
