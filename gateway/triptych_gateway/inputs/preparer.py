"""Checks a request and makes what the stages need from it, without calling any."""

import asyncio
from dataclasses import dataclass, replace

from triptych import v1 as pb
from triptych.errors import InvalidRequest, NotFound
from triptych.media.loader import ImageLoader, LoadedImage
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.formats import compile_format
from triptych.protocol.sampling import complete_sampling
from triptych.rpc.admission import Reservation
from triptych.settings import FrontSettings
from triptych.telemetry.tracing import span
from triptych_gateway.inputs.prompt import PromptBuilder
from triptych_gateway.outputs.stop_strings import check_stop_strings

Request = pb.GenerateRequest | pb.PrepareRequest
MAX_SALT_CHARACTERS = 1024


@dataclass(frozen=True)
class PreparedRequest:
    prompt: pb.Prompt
    images: list[LoadedImage]
    samplings: list[pb.Sampling]  # one for each answer


class Preparer:
    def __init__(self, checkpoint: Checkpoint, settings: FrontSettings) -> None:
        self.model_names = list(settings.served_model_name or [checkpoint.name])
        self._loader = ImageLoader(checkpoint.family, settings, verify=True)
        self._checkpoint = checkpoint
        self._limits = settings
        self._prompts = PromptBuilder(checkpoint, settings.chat_template)

    async def prepare(
        self, request: Request, context_tokens: int, memory: Reservation
    ) -> PreparedRequest:
        self._check(request)
        with span("load images"):
            loaded = await self.load(
                self._prompts.images(request.messages), memory, request.cache_salt
            )
        with span("expand prompt"):
            prompt = await asyncio.to_thread(self._prompts.build, request.messages, loaded)
        prompt.cache_salt = request.cache_salt
        samplings = await asyncio.to_thread(self._samplings, request, prompt, context_tokens)
        return PreparedRequest(
            prompt, [replace(each, embeddings=None) for each in loaded], samplings
        )

    async def load(
        self, images: list[pb.Image], memory: Reservation, salt: str = ""
    ) -> list[LoadedImage]:
        if self._limits.image_detail == "low":
            for image in images:
                image.detail = pb.IMAGE_DETAIL_LOW
        return await self._loader.load(images, memory.add, salt)

    def _check(self, request: Request) -> None:
        if request.model and request.model not in self.model_names:
            served = ", ".join(map(repr, self.model_names))
            raise NotFound(f"model {request.model[:200]!r} is not served, only {served}")
        if request.HasField("n") and not 1 <= request.n <= self._limits.max_choices:
            raise InvalidRequest(
                f"n must be from 1 to {self._limits.max_choices} (--max-choices), not {request.n}"
            )
        if len(request.cache_salt) > MAX_SALT_CHARACTERS:
            raise InvalidRequest(f"cache_salt is over {MAX_SALT_CHARACTERS} characters")
        check_stop_strings(request.stop, self._limits)

    def _samplings(self, request: Request, prompt: pb.Prompt, context: int) -> list[pb.Sampling]:
        first = complete_sampling(
            request.sampling, self._checkpoint, len(prompt.token_ids), context, self._limits
        )
        compile_format(first, self._checkpoint, [])  # refuses a bad one before any stage works
        samplings = [pb.Sampling() for _ in range(request.n or 1)]
        for index, sampling in enumerate(samplings):
            sampling.CopyFrom(first)
            sampling.seed = (first.seed + index + 2**63) % 2**64 - 2**63
        return samplings
