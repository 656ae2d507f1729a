"""The prepare stage: checks a request and makes what the workers need, without calling any."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from triptych import v1 as pb
from triptych.errors import InvalidRequest, TriptychError
from triptych.media.image.decoding import sample_image
from triptych.media.sources import Attachment
from triptych.models.checkpoint import Checkpoint
from triptych.models.digests import digest_text, whole_fingerprint
from triptych.models.processor import default_chat_template
from triptych.multimodal.item import MediaItem
from triptych.multimodal.loader import MediaLoader
from triptych.multimodal.messages import files_for_gateway
from triptych.multimodal.resolution import Resolution
from triptych.protocol.prompts import check_prompt_fits, check_token_ids
from triptych.rpc.admission import Reservation
from triptych.settings import FrontSettings
from triptych.telemetry.tracing import span
from triptych_gateway.inputs.answer_plan import plan_answers
from triptych_gateway.inputs.pooling_prompt import PoolingPromptBuilder
from triptych_gateway.inputs.prompt import PromptBuilder
from triptych_gateway.inputs.prompt_limits import PromptLimits
from triptych_gateway.inputs.reasoning import (
    budget_of,
    check_reasoning,
    effort_variables,
    with_budget,
)
from triptych_gateway.inputs.sampling import grammar_of, samplings_for
from triptych_gateway.inputs.template import TemplateOptions
from triptych_gateway.inputs.tools import Toolbox, load_object
from triptych_gateway.outputs.answer_parser import ParsingPlan, Section
from triptych_gateway.outputs.loops import check_repetition_detection
from triptych_gateway.outputs.markup import ResponseMarkup
from triptych_gateway.outputs.stop_strings import check_stop_strings
from triptych_gateway.request.generation import GenerationRequest, PreparedRequest

MAX_SALT_CHARACTERS = 1024
SERVED_FOR = {
    "generate": "this model is served to write answers; to embed with it, give --runner pooling",
    "embed": "this is an embedding model, for /v1/embeddings, /score, /rerank and `batch --embed`",
    "score": "this is a reranker, for /score and /rerank",
}
# Besides the chat template, the settings that change what a request is answered with.
ANSWER_DEFAULTS = {
    "image_detail",
    "max_image_tokens",
    "mm_processor_kwargs",
    "pdf_dpi",
    "separate_reasoning",
}


class Preparer:
    """The step from a `GenerationRequest` to a `PreparedRequest`.

    It has the whole prompt before any worker runs, so it refuses most bad requests by itself.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: FrontSettings,
        served_context: Callable[[], int] | None = None,
    ) -> None:
        self._served_context = served_context or (lambda: checkpoint.context_tokens)
        self.loader = MediaLoader(checkpoint.family, settings)
        self._resolution = Resolution.from_settings(checkpoint.family, settings)
        self._checkpoint = checkpoint
        self._settings = settings
        self._limits = PromptLimits(checkpoint)
        family, pooling = checkpoint.family, checkpoint.pooling
        has_template = (
            family.encoders or settings.chat_template or default_chat_template(family.processor)
        )
        self._pooled = pooling and PoolingPromptBuilder(checkpoint, pooling, settings)
        self._chat = None
        if has_template and not pooling:
            self._chat = PromptBuilder(checkpoint, settings.chat_template, settings)
        builder = self._pooled or self._chat
        self.chat_template = builder.template.source if builder else ""
        self._markup = self._chat.template.markup if self._chat else ResponseMarkup(checkpoint)
        defaults = settings.model_dump_json(include=ANSWER_DEFAULTS)
        self._defaults_digest = digest_text(f"{defaults} {self.chat_template}{pooling or ''}")

    @property
    def _prompts(self) -> PromptBuilder:
        if not self._chat:
            raise InvalidRequest(
                "this model has no chat template; use /v1/completions, or give --chat-template"
            )
        return self._chat

    def system_fingerprint(self, model: pb.ModelIdentity) -> str:
        """One name for all that shapes an answer, and is not in its request."""
        return f"fp_{whole_fingerprint(model)[:16]}_{self._defaults_digest[:8]}"

    async def prepare(
        self, request: GenerationRequest, context_tokens: int, memory: Reservation
    ) -> PreparedRequest:
        self._check(request)
        if request.raw_prompt is not None:
            return await asyncio.to_thread(
                self._prepare_raw, request, request.raw_prompt, context_tokens
            )
        with span("load images"):
            sources = await asyncio.to_thread(self._find_images, request)
            images = await self.load_images(sources, request.mm_processor_kwargs, memory)
        with span("expand prompt"):
            if self._pooled:
                prompt = await asyncio.to_thread(self._build_pooled, self._pooled, request, images)
                check_prompt_fits(len(prompt.token_ids), context_tokens)
                return PreparedRequest(prompt, images, [pb.Sampling()])
            prompt, toolbox, first_section = await asyncio.to_thread(
                self._build_prompt, request, images
            )
        template, parsing = self._prompts.template, None
        markup = template.markup
        request = replace(request, sampling=with_budget(request, markup.reasoning, first_section))
        separates = self._separate_reasoning(request) is not False
        may_reason = markup.reasoning and (
            first_section is not Section.TEXT or markup.reasoning.may_begin_anywhere
        )
        if request.tools or (separates and may_reason):
            sampling, parsing = plan_answers(request, toolbox, template, first_section)
            request = replace(request, sampling=sampling)
        return await asyncio.to_thread(
            self._complete, request, prompt, images, parsing, context_tokens
        )

    async def warm_up(self, memory: Reservation) -> None:
        """Builds one prompt, so that no request is the first to use the template and processor."""
        parts = (
            [pb.Part(image=pb.Image(data=sample_image()))]
            if self._checkpoint.family.encoders
            else []
        )
        message = pb.Message(role=pb.ROLE_USER, parts=[*parts, pb.Part(text="What is this?")])
        task = self._checkpoint.task
        request = GenerationRequest([message] * (1 + (task == "score")), pb.Sampling(), task=task)
        with suppress(TriptychError):  # the limits, or the operator's template, may refuse it
            await self.prepare(request, self._checkpoint.context_tokens, memory)

    async def verify_images(self, prepared: PreparedRequest, memory: Reservation) -> None:
        await self.loader.verify(prepared.images, memory)

    async def load_images(
        self, sources: list[Attachment], options: pb.ProcessorOptions, memory: Reservation
    ) -> list[MediaItem]:
        """Reads only their headers. An encoder decodes each, and finds any damage further in."""
        if not self._checkpoint.family.encoders:
            if sources or options.ByteSize():
                raise InvalidRequest("this model reads only text, since it has no tower")
            return []
        context = self._served_context()
        files = files_for_gateway(sources, options, self._resolution, self._settings, context)
        return await self.loader.load(files, memory)

    def _find_images(self, request: GenerationRequest) -> list[Attachment]:
        tool_texts = [tool.name + tool.description + tool.parameters for tool in request.tools]
        others = [*tool_texts, request.chat_template_kwargs, request.instruction or ""]
        return self._limits.attachments(request.messages, others)

    def _prepare_raw(
        self, request: GenerationRequest, raw: pb.RawPrompt, context_tokens: int
    ) -> PreparedRequest:
        family, token_ids = self._checkpoint.family, list(raw.token_ids)
        if request.messages or request.tools or (raw.text and token_ids):
            raise InvalidRequest("a raw prompt is a text or tokens, with no messages and no tools")
        if not token_ids:
            self._limits.check_length([raw.text])
            adds = raw.add_special_tokens or not raw.HasField("add_special_tokens")
            token_ids = family.processor.tokenizer.encode(
                raw.text, add_special_tokens=adds, verbose=False
            )
        if not token_ids:
            raise InvalidRequest("the prompt is empty")
        check_token_ids(token_ids, self._checkpoint.vocabulary_size)
        if not family.image_token_ids.isdisjoint(token_ids):
            raise InvalidRequest("the prompt has an image's placeholder; send images in messages")
        prompt = pb.Prompt(token_ids=token_ids, cache_salt=request.cache_salt)
        return self._complete(request, prompt, [], None, context_tokens)

    def _complete(
        self,
        request: GenerationRequest,
        prompt: pb.Prompt,
        images: list[MediaItem],
        parsing: ParsingPlan | None,
        context_tokens: int,
    ) -> PreparedRequest:
        model, limits = self._checkpoint, self._settings
        samplings = samplings_for(request, prompt, images, context_tokens, model, limits)
        skipped = self._markup.control_token_ids if request.skip_special_tokens else frozenset()
        grammar = partial(grammar_of, samplings[0], model, limits)
        new_grammar = grammar if request.field_confidence else None
        return PreparedRequest(prompt, images, samplings, parsing, skipped, new_grammar)

    def _build_pooled(
        self, builder: PoolingPromptBuilder, request: GenerationRequest, images: list[MediaItem]
    ) -> pb.Prompt:
        self._check_text_layers(images)
        prompt = builder.build(request, images)
        prompt.cache_salt = request.cache_salt
        return prompt

    def _check_text_layers(self, images: list[MediaItem]) -> None:
        self._limits.check_length([image.text_layer for image in images if image.shows_text])

    def _build_prompt(
        self, request: GenerationRequest, images: list[MediaItem]
    ) -> tuple[pb.Prompt, Toolbox, Section]:
        """Also returns the part of its answer that the model begins in."""
        self._check_text_layers(images)
        toolbox, template = Toolbox.read(request, self._settings), self._prompts.template
        variables = effort_variables(request.reasoning_effort, template.effort_levels)
        variables |= load_object(
            request.chat_template_kwargs, "chat_template_kwargs", self._settings
        )
        has_format = request.sampling.HasField("format")
        is_format_first = has_format and not self._reasons_before_format(request, variables)
        if (is_format_first or not request.thinks_by_default) and self._prompts.opens_reasoning:
            variables.setdefault("enable_thinking", False)
        add_generation_prompt = request.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not request.continue_final_message
        options = TemplateOptions(
            tools=[tool.for_template() for tool in toolbox.tools],
            variables=variables,
            continue_final_message=request.continue_final_message,
            add_generation_prompt=add_generation_prompt,
        )
        prompt = self._prompts.build(request.messages, images, options)
        prompt.cache_salt = request.cache_salt

        section = self._prompts.first_section(prompt)
        # A grammar offers reasoning only to a model that reasons, or others would escape by it.
        may_reason = template.knows_reasoning or not (has_format or toolbox.constrains_calls)
        begins_with_text = request.continue_final_message or is_format_first or not may_reason
        if section is Section.OPENING and begins_with_text:
            section = Section.TEXT
        return prompt, toolbox, section

    def _separate_reasoning(self, request: GenerationRequest) -> bool | None:
        choices = request.separate_reasoning, self._settings.separate_reasoning
        return next((each for each in choices if each is not None), None)

    def _reasons_before_format(self, request: GenerationRequest, variables: dict[str, Any]) -> bool:
        """Unless a request asks for reasoning, its `max_tokens` is meant for the format alone."""
        asks = variables.get("enable_thinking") or budget_of(request) is not None
        chosen = self._separate_reasoning(request)
        return bool(request.tools or (asks if chosen is None else chosen))

    def _check(self, request: GenerationRequest) -> None:
        if request.task != (task := self._checkpoint.task):
            raise InvalidRequest(SERVED_FOR[task])
        if not 1 <= request.n <= self._settings.max_choices:
            raise InvalidRequest(
                f"n must be from 1 to {self._settings.max_choices} (--max-choices), not {request.n}"
            )
        if len(request.cache_salt) > MAX_SALT_CHARACTERS:
            raise InvalidRequest(f"cache_salt is over {MAX_SALT_CHARACTERS} characters")
        if request.continue_final_message and request.add_generation_prompt:
            raise InvalidRequest("continue_final_message cannot go with add_generation_prompt")
        if request.sampling.format.HasField("structure"):
            raise InvalidRequest("format.structure is for the workers; give the gateway tools")
        if request.field_confidence and not request.sampling.HasField("format"):
            raise InvalidRequest("field_confidence needs structured output, such as a JSON schema")
        check_reasoning(request)
        check_repetition_detection(request.repetition_detection)
        check_stop_strings(request.stop_strings, self._settings)
