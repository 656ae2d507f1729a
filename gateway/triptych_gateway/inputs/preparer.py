"""The prepare stage: checks a request and makes what the workers need, without calling any."""

import asyncio

from triptych import v1 as pb
from triptych.errors import InvalidRequest, NotFound
from triptych.media.loader import ImageLoader, LoadedImage
from triptych.models.checkpoint import Checkpoint
from triptych.rpc.admission import Reservation
from triptych.settings import FrontSettings
from triptych.telemetry.tracing import span
from triptych_gateway.inputs.prompt import PromptBuilder
from triptych_gateway.inputs.sampling import samplings_for
from triptych_gateway.outputs.stop_strings import check_stop_strings
from triptych_gateway.request.generation import GenerationRequest, PreparedRequest

MAX_SALT_CHARACTERS = 1024


class Preparer:
    """The step from a `GenerationRequest` to a `PreparedRequest`.

    It has the whole prompt before any worker runs, so it refuses most bad requests by itself.
    """

    def __init__(self, checkpoint: Checkpoint, settings: FrontSettings) -> None:
        self.model_names = list(settings.served_model_name or [checkpoint.name])
        self._loader = ImageLoader(checkpoint.family, settings, keep_embeddings=False)
        self._checkpoint = checkpoint
        self._settings = settings
        self._prompts = PromptBuilder(checkpoint, settings.chat_template)

    async def prepare(
        self, request: GenerationRequest, context_tokens: int, memory: Reservation
    ) -> PreparedRequest:
        self._check(request)
        with span("load images"):
            sources = await asyncio.to_thread(self._prompts.images, request.messages)
            images = await self.load_images(sources, memory)
        with span("expand prompt"):
            prompt = await asyncio.to_thread(self._prompts.build, request.messages, images)
        prompt.cache_salt = request.cache_salt
        samplings = await asyncio.to_thread(
            samplings_for, request, prompt, context_tokens, self._checkpoint, self._settings
        )
        return PreparedRequest(prompt, images, samplings)

    async def verify_images(self, prepared: PreparedRequest, memory: Reservation) -> None:
        await self._loader.verify(prepared.images, memory)

    async def load_images(self, sources: list[pb.Image], memory: Reservation) -> list[LoadedImage]:
        """Reads only their headers. An encoder decodes each, and finds any damage further in."""
        if self._settings.image_detail == "low":
            for image in sources:
                if image.detail == pb.IMAGE_DETAIL_UNSPECIFIED:
                    image.detail = pb.IMAGE_DETAIL_LOW
        return await self._loader.load(sources, memory)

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
        check_stop_strings(request.stop_strings, self._settings)
