"""Builds the prompt that an embedding model or a reranker was trained on."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.pooling import Pooling
from triptych.models.processor import default_chat_template
from triptych.multimodal.item import MediaItem
from triptych.settings import FrontSettings
from triptych_gateway.inputs.guarded_template import GuardedTemplate, read_template
from triptych_gateway.inputs.template import ChatTemplate, TemplateOptions
from triptych_gateway.inputs.template_probe import as_parts, as_string
from triptych_gateway.inputs.turns import ContentParts, parts_for, read_turns, text_part
from triptych_gateway.request.generation import GenerationRequest

PLAIN_TEXT = "{{ messages[0].content }}"
PAIR_ROLES = ("query", "document")


class PoolingPromptBuilder:
    """The step from an input to token ids. It blocks, so call it off the event loop."""

    def __init__(self, checkpoint: Checkpoint, pooling: Pooling, settings: FrontSettings) -> None:
        family, file = checkpoint.family, settings.chat_template
        self._pooling = pooling
        self._settings = settings
        self._tokenizer = family.processor.tokenizer
        self._has_processor = bool(family.encoders)
        # Without a template an image would have no place, so a model with a tower gets its own.
        is_templated = (
            self._has_processor if pooling.message_format is None else pooling.message_format
        )
        self._is_plain = not (is_templated or file or pooling.score_token_ids)
        self._form = as_parts if pooling.message_format == "structured" else as_string
        if self._is_plain:
            self.template = GuardedTemplate(family, PLAIN_TEXT)
        elif pooling.score_token_ids:
            own = pooling.template or default_chat_template(family.processor) or ""
            self.template = GuardedTemplate(family, read_template(file) if file else own)
            self._check_writes_pairs()
        else:
            self.template = ChatTemplate(checkpoint, file, settings, default=pooling.template)
        # What the tokenizer puts before and after any text.
        marked = self._tokenizer("x", return_special_tokens_mask=True)
        is_own = [not each for each in marked["special_tokens_mask"]]
        self._opening = marked["input_ids"][: is_own.index(True)]
        self._closing = marked["input_ids"][len(is_own) - is_own[::-1].index(True) :]

    def build(self, request: GenerationRequest, images: Sequence[MediaItem]) -> pb.Prompt:
        instruction = request.instruction
        if instruction is None:
            instruction = self._pooling.prompt_for(request.input_type)
        if isinstance(self.template, ChatTemplate):
            token_ids = self._of_conversation(self.template, request, instruction, images)
        elif self._is_plain:
            token_ids = self._of_text(request, instruction, images)
        else:
            token_ids = self._of_pair(self._contents(request, images), instruction, images)
        if self._adds_special_tokens(request, token_ids):
            token_ids = [*self._opening, *token_ids, *self._closing]
        if not token_ids:
            raise InvalidRequest("it is empty")
        return self.template.placeholders.expand(token_ids, images)

    def _of_conversation(
        self,
        template: ChatTemplate,
        request: GenerationRequest,
        instruction: str,
        images: Sequence[MediaItem],
    ) -> list[int]:
        messages = list(request.messages)
        if instruction and messages[0].role not in (pb.ROLE_SYSTEM, pb.ROLE_DEVELOPER):
            messages.insert(0, pb.Message(role=pb.ROLE_SYSTEM, parts=[pb.Part(text=instruction)]))
        variables = dict(self._pooling.template_variables)
        opens_turn = variables.pop("add_generation_prompt", True)
        if request.add_generation_prompt is not None or request.continue_final_message:
            opens_turn = bool(request.add_generation_prompt)
        options = TemplateOptions([], variables, request.continue_final_message, opens_turn)
        return template.token_ids(messages, options, images)

    def _of_text(
        self, request: GenerationRequest, instruction: str, images: Sequence[MediaItem]
    ) -> list[int]:
        contents = self._contents(request, images)
        if images or len(contents) > 1:
            raise InvalidRequest("this model embeds one plain text, and has no chat template")
        content = instruction + as_string(contents[0])
        return self.template.tokenize([{"role": "user", "content": content}], {}, [])

    def _of_pair(
        self, contents: list[ContentParts], instruction: str, images: Sequence[MediaItem]
    ) -> list[int]:
        turns = [("system", [text_part(instruction)])] if instruction else []
        turns += zip(PAIR_ROLES, contents, strict=True)
        conversation: list[Any] = [
            {"role": role, "content": self._form(parts)} for role, parts in turns
        ]
        return self.template.tokenize(conversation, self._pooling.template_variables, images)

    def _contents(
        self, request: GenerationRequest, images: Sequence[MediaItem]
    ) -> list[ContentParts]:
        files = (parts_for(items) for _, items in groupby(images, lambda each: each.attachment))
        turns = read_turns(request.messages, files, self._settings)
        if any(turn.role != "user" for turn in turns):
            raise InvalidRequest("this model takes only a user's message; see `instruction`")
        # Joined, or two parts could spell a control token between them.
        return [self.template.control_tokens.join_split_tokens(turn.parts) for turn in turns]

    def _adds_special_tokens(self, request: GenerationRequest, token_ids: list[int]) -> bool:
        """After a template, a processor adds them unless there is a BOS. A tokenizer does not."""
        if request.add_special_tokens is not None:
            return request.add_special_tokens
        has_bos = token_ids[:1] == [self._tokenizer.bos_token_id]
        return self._is_plain or (self._has_processor and not has_bos)

    def _check_writes_pairs(self) -> None:
        """A template for chat would drop both texts, and give every document the same score."""
        probes = ["QUERYPROBE", "DOCUMENTPROBE"]
        try:
            token_ids = self._of_pair([[text_part(each)] for each in probes], "", [])
        except InvalidRequest as error:
            raise StartupError(f"for a query and a document, {error}") from None
        text = self._tokenizer.decode(token_ids)
        if "'type': 'text'" in text or not all(each in text for each in probes):
            raise StartupError(
                "the reranker's chat template does not write out messages of the roles `query` "
                "and `document`; give one that does as --chat-template"
            )
