"""Builds the prompt: the chat template, with each image expanded to its placeholders."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.checkpoint import Checkpoint
from triptych.multimodal.item import MediaItem
from triptych.settings import Limits
from triptych_gateway.inputs.template import ChatTemplate, TemplateOptions
from triptych_gateway.outputs.answer_parser import Section

ENDING_TOKENS = 32  # enough for the reasoning's delimiters, however they are spelt


class PromptBuilder:
    """The step from messages to token ids. Its methods block, so call them off the event loop."""

    def __init__(
        self, checkpoint: Checkpoint, template: Path | None = None, limits: Limits | None = None
    ) -> None:
        tokenizer = checkpoint.family.processor.tokenizer
        self._tokenizer = tokenizer
        self._own_templates = {
            modality: ChatTemplate(checkpoint, template, limits, default=encoder.chat_template)
            for modality, encoder in checkpoint.family.encoders.items()
            if encoder.chat_template
        }
        self.template = ChatTemplate(checkpoint, template, limits)
        bos = tokenizer.bos_token_id
        has_processor = bool(checkpoint.family.encoders)
        self._opening = [bos] if has_processor and tokenizer.encode("")[:1] == [bos] else []
        # Only then is thinking ever turned off unasked. Other templates would add words for that.
        self.opens_reasoning = False
        with suppress(InvalidRequest):  # a template may insist on an image
            hello = self.build([pb.Message(role=pb.ROLE_USER, parts=[pb.Part(text="Hi")])], [])
            self.opens_reasoning = self.first_section(hello) is Section.REASONING

    def build(
        self,
        messages: Sequence[pb.Message],
        images: Sequence[MediaItem],
        options: TemplateOptions | None = None,
    ) -> pb.Prompt:
        own = (self._own_templates.get(image.placeholders.modality) for image in images)
        template = next(filter(None, own), self.template)
        template_ids = template.token_ids(messages, options, images)
        # The processor adds a BOS that the template did not write; the tokenizer alone does not.
        if template_ids[:1] != self._opening:
            template_ids = self._opening + template_ids
        return template.placeholders.expand(template_ids, images)

    def first_section(self, prompt: pb.Prompt) -> Section:
        """The part of its answer that the model begins in. A template may open its reasoning."""
        if not (reasoning := self.template.markup.reasoning):
            return Section.TEXT
        last_tokens = list(prompt.token_ids[-ENDING_TOKENS:])
        ending = self._tokenizer.decode(last_tokens).rstrip()
        is_spelt_out = reasoning.start.token_id not in (None, *last_tokens)
        if ending.endswith((reasoning.start.text + reasoning.label).rstrip()) and not is_spelt_out:
            return Section.REASONING
        return Section.TEXT if ending.endswith(reasoning.end.text) else Section.OPENING
