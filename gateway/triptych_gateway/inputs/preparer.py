"""The prepare stage: checks a request and makes what the workers need, without calling any."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from triptych import v1 as pb
from triptych.errors import InvalidRequest, NotFound, TriptychError
from triptych.media.image.decoding import sample_image
from triptych.media.sources import Attachment
from triptych.models.checkpoint import Checkpoint
from triptych.models.digests import digest_text, whole_fingerprint
from triptych.multimodal.item import MediaItem
from triptych.multimodal.loader import MediaLoader
from triptych.multimodal.messages import files_for_gateway
from triptych.multimodal.resolution import Resolution
from triptych.rpc.admission import Reservation
from triptych.settings import FrontSettings
from triptych.telemetry.tracing import span
from triptych_gateway.inputs.answer_plan import plan_answers
from triptych_gateway.inputs.prompt import PromptBuilder
from triptych_gateway.inputs.sampling import samplings_for
from triptych_gateway.inputs.template import TemplateOptions
from triptych_gateway.inputs.tools import Toolbox, load_object
from triptych_gateway.outputs.answer_parser import Section
from triptych_gateway.outputs.stop_strings import check_stop_strings
from triptych_gateway.request.generation import GenerationRequest, PreparedRequest

MAX_SALT_CHARACTERS = 1024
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
        self.model_names = list(settings.served_model_name or [checkpoint.name])
        self._loader = MediaLoader(checkpoint.family, settings)
        self._resolution = Resolution.from_settings(checkpoint.family, settings)
        self._checkpoint = checkpoint
        self._settings = settings
        self._prompts = PromptBuilder(checkpoint, settings.chat_template, settings)
        defaults = settings.model_dump_json(include=ANSWER_DEFAULTS)
        self._defaults_digest = digest_text(f"{defaults} {self._prompts.template_source}")

    def system_fingerprint(self, model: pb.ModelIdentity) -> str:
        """One name for all that shapes an answer, and is not in its request."""
        return f"fp_{whole_fingerprint(model)[:16]}_{self._defaults_digest[:8]}"

    async def prepare(
        self, request: GenerationRequest, context_tokens: int, memory: Reservation
    ) -> PreparedRequest:
        self._check(request)
        with span("load images"):
            sources = await asyncio.to_thread(self._find_images, request)
            images = await self.load_images(sources, request.mm_processor_kwargs, memory)
        with span("expand prompt"):
            prompt, toolbox = await asyncio.to_thread(self._build_prompt, request, images)
        parsing = None
        if self._is_parsed(request):
            first_section = self._first_section(request, toolbox, prompt)
            sampling, parsing = plan_answers(request, toolbox, self._prompts.markup, first_section)
            request = replace(request, sampling=sampling)
        samplings = await asyncio.to_thread(
            samplings_for, request, prompt, context_tokens, self._checkpoint, self._settings
        )
        return PreparedRequest(prompt, images, samplings, parsing)

    async def warm_up(self, memory: Reservation) -> None:
        """Builds one prompt, so that no request is the first to use the template and processor."""
        parts = [pb.Part(image=pb.Image(data=sample_image())), pb.Part(text="What is this?")]
        request = GenerationRequest([pb.Message(role=pb.ROLE_USER, parts=parts)], pb.Sampling())
        with suppress(TriptychError):  # the limits, or the operator's template, may refuse it
            sources = await asyncio.to_thread(self._find_images, request)
            images = await self.load_images(sources, request.mm_processor_kwargs, memory)
            await asyncio.to_thread(self._build_prompt, request, images)

    async def verify_images(self, prepared: PreparedRequest, memory: Reservation) -> None:
        await self._loader.verify(prepared.images, memory)

    async def load_images(
        self, sources: list[Attachment], options: pb.ProcessorOptions, memory: Reservation
    ) -> list[MediaItem]:
        """Reads only their headers. An encoder decodes each, and finds any damage further in."""
        context = self._served_context()
        files = files_for_gateway(sources, options, self._resolution, self._settings, context)
        return await self._loader.load(files, memory)

    def _find_images(self, request: GenerationRequest) -> list[Attachment]:
        tool_texts = [tool.name + tool.description + tool.parameters for tool in request.tools]
        return self._prompts.attachments(
            request.messages, [*tool_texts, request.chat_template_kwargs]
        )

    def _build_prompt(
        self, request: GenerationRequest, images: list[MediaItem]
    ) -> tuple[pb.Prompt, Toolbox]:
        toolbox = Toolbox.read(request, self._settings)
        variables = load_object(
            request.chat_template_kwargs, "chat_template_kwargs", self._settings
        )
        if request.sampling.HasField("format") and not self._is_parsed(request):
            # The format then holds from the first token, which must not lie inside the reasoning.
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
        return prompt, toolbox

    def _is_parsed(self, request: GenerationRequest) -> bool:
        separates = request.separate_reasoning or self._settings.separate_reasoning
        return bool(request.tools) or (separates and self._prompts.markup.reasoning is not None)

    def _first_section(
        self, request: GenerationRequest, toolbox: Toolbox, prompt: pb.Prompt
    ) -> Section:
        section = self._prompts.first_section(prompt)
        # A grammar offers reasoning only to a model that reasons, or others would escape by it.
        is_enforced = request.sampling.HasField("format") or toolbox.constrains_calls
        may_reason = self._prompts.knows_reasoning or not is_enforced
        if section is Section.OPENING and (request.continue_final_message or not may_reason):
            return Section.TEXT
        return section

    def _check(self, request: GenerationRequest) -> None:
        if request.model and request.model not in self.model_names:
            served = ", ".join(map(repr, self.model_names))
            raise NotFound(f"model {request.model[:200]!r} is not served, only {served}")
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
        check_stop_strings(request.stop_strings, self._settings)
