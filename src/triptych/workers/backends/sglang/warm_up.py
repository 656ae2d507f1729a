"""Sends SGLang's engine its first requests, on which it compiles kernels and imports modules."""

import logging
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

import torch
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST

from triptych import v1 as pb
from triptych.errors import StartupError, TriptychError
from triptych.memory.pool import Pool
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.ranges import ranges_of, total_count
from triptych.protocol.sampling_params import SamplingParams
from triptych.rpc.tasks import first_of
from triptych.workers.backends.interface import GenerationJob
from triptych.workers.backends.sglang.engine import SglangEngine
from triptych.workers.backends.sglang.media import image_data

logger = logging.getLogger(__name__)

ANSWER_TOKENS = 3
IMAGE_SIDE = 128
GREEDY = SamplingParams(ANSWER_TOKENS, seed=0, temperature=0, ignore_eos=True)
DRAWN = SamplingParams(ANSWER_TOKENS, seed=0, temperature=0.7, top_p=0.9, top_k=20, ignore_eos=True)


class EngineWarmUp:
    """Two short answers, to a text and to an image, which the engine then forgets.

    A worker of one stage has no partner yet, so it asks SGLang to pretend the hand-off.
    """

    def __init__(
        self, engine: SglangEngine, checkpoint: Checkpoint, skeleton: Any, pool: Pool | None
    ) -> None:
        """`pool` is the embedding pool, which a decode worker lacks."""
        self._engine = engine
        self._checkpoint = checkpoint
        self._skeleton = skeleton
        self._pool = pool

    async def run(self) -> None:
        try:
            await first_of([self._answer_and_forget(), self._engine.watch()])
        except (RuntimeError, TriptychError) as error:
            raise StartupError(f"SGLang failed on its first request: {error}") from error

    async def _answer_and_forget(self) -> None:
        text = self._checkpoint.family.processor.tokenizer.encode("What is this?")
        try:
            await self._answer(pb.Prompt(token_ids=text), GREEDY, rendezvous_id=1)
            await self._answer(self._with_image(text), DRAWN, rendezvous_id=2)
            logger.info("the engine is warm")
        except TriptychError as error:  # as when the pool is smaller than the prompt
            logger.warning("the warm-up was cut short: %s", error)
        await self._engine.clear_cache()
        # SGLang publishes its counters after it has answered the first, and before the second.
        await self._engine.clear_cache()

    def _with_image(self, text: list[int]) -> pb.Prompt:
        if not self._checkpoint.family.encoders:
            return pb.Prompt(token_ids=text)
        images = self._checkpoint.family.images
        image = images.expand(IMAGE_SIDE, IMAGE_SIDE, low_detail=True)
        at = [at for at, each in enumerate(image.token_ids) if each == images.token_id]
        return pb.Prompt(
            token_ids=[*text, *image.token_ids, *text],
            images=[
                pb.ImageLayout(spans=ranges_of([len(text) + each for each in at]), grid=image.grid)
            ],
        )

    async def _answer(
        self, prompt: pb.Prompt, sampling: SamplingParams, rendezvous_id: int
    ) -> None:
        if len(prompt.token_ids) + ANSWER_TOKENS > self._engine.context_tokens:
            return
        job = GenerationJob.from_checked(
            prompt, [], pb.Sampling(**asdict(sampling)), None, self._checkpoint
        )
        rows = sum(total_count(image.spans) for image in prompt.images)
        embeddings = None
        if self._pool:
            embeddings = torch.zeros(rows, self._pool.rows.shape[1], dtype=self._pool.rows.dtype)
        images = image_data(job, embeddings, self._checkpoint.family, self._skeleton)
        # That host is only a marker, which SGLang never dials.
        pretence = {"bootstrap_host": FAKE_BOOTSTRAP_HOST, "bootstrap_room": rendezvous_id}
        inputs = {"image_data": images, **(pretence if self._engine.hands_off else {})}
        made_up_tokens = 0 if self._pool else 1
        async with aclosing(self._engine.generate(job, "", made_up_tokens, **inputs)) as stream:
            async for _ in stream:
                if self._pool and self._engine.hands_off:  # prefill makes only the first token
                    return
