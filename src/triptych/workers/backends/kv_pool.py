"""Makes the HF back end's KV pool, and the runner that works on it."""

from collections.abc import Callable
from itertools import cycle

import torch
from torch import Tensor

from triptych.errors import StartupError
from triptych.memory.layout import CacheLayout
from triptych.memory.pool import Pool
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.interface import Runner, RunnerInputs
from triptych.runner.plan import Chunk
from triptych.runner.sampling.sampler import sample
from triptych.runner.selection import choose_runner
from triptych.runner.self_test import trial_sequence
from triptych.settings import LanguageSettings
from triptych.workers.worker import Worker

TRIAL_POOL_TOKENS = 1400  # enough for the self-test's long prompt, and a few others
# The options that take the most memory.
TRIAL_SAMPLING = SamplingParams(max_tokens=1, seed=0, top_p=0.9, min_p=0.01, logprobs=1)


class KvPoolBuilder:
    """The maker of a pool that is as large as the settings say, or else as the GPU allows."""

    def __init__(
        self,
        worker: Worker,
        settings: LanguageSettings,
        layout: CacheLayout,
        step_tokens: int,
        inputs_for: Callable[[Tensor], RunnerInputs],
    ) -> None:
        """`inputs_for` takes the pool's blocks."""
        self._worker = worker
        self._device = worker.device
        self._settings = settings
        self._layout = layout
        self._step_tokens = step_tokens
        self._inputs_for = inputs_for

    async def build(self) -> tuple[Pool, Runner]:
        device, layout = self._device, self._layout
        if not (device.share and device.sizes_kv_pool):
            rows = device.kv_rows(self._settings, layout, self._step_tokens)
            return await self._build(rows, self._choose_runner)
        # torch keeps the memory that the trial took, so what is free afterwards is for the pools.
        await device.run(self._try_without_a_pool)
        async with device.share.turn(device.spare_bytes) as pool_bytes:
            # The trial runs again, or the next worker might count that memory as free.
            return await self._build(pool_bytes // layout.row_bytes, self._choose_and_try)

    async def _build(self, rows: int, choose: Callable[[Tensor], Runner]) -> tuple[Pool, Runner]:
        device, layout = self._device, self._layout
        if not layout.longest_sequence(rows, self._step_tokens):
            raise StartupError(
                f"{device.torch} has no room for a KV pool that holds one sequence. Workers that "
                "share a GPU must start together, or each have a --kv-memory-fraction. A lower "
                "--max-batch-tokens or --max-batch-size leaves more"
            )
        pool = Pool("kv", rows, {"kv": layout.block_shape}, device.dtype, device.torch)
        await self._worker.register(pool)
        return pool, await device.run(choose, pool.rows.view(-1, *layout.block_shape))

    def _choose_runner(self, cache: Tensor) -> Runner:
        limits = self._settings.max_batch_size, self._step_tokens
        return choose_runner(self._inputs_for(cache), self._worker.fast_paths, *limits)

    def _try_without_a_pool(self) -> None:
        layout = self._layout
        shape = layout.unslid_rows(TRIAL_POOL_TOKENS) + 2 * layout.state_rows, *layout.block_shape
        self._choose_and_try(
            torch.zeros(shape, dtype=self._device.dtype, device=self._device.torch)
        )

    @torch.inference_mode()
    def _choose_and_try(self, cache: Tensor) -> Runner:
        """Run the largest step that the scheduler may plan: a full batch beside a long prompt.

        Only its memory matters, so its sequences share rows.
        """
        runner, inputs = self._choose_runner(cache), self._inputs_for(cache)
        rows = cycle(range(len(cache)))
        lengths = [*[1] * (self._settings.max_batch_size - 1), self._step_tokens]
        axes = inputs.family.position_axes
        sequences = [trial_sequence([0] * length, axes, self._layout, rows) for length in lengths]
        for sequence in sequences if inputs.task == "generate" else ():
            sequence.transcript.sampling = TRIAL_SAMPLING
        chunks = [Chunk(sequence, 0, len(sequence)) for sequence in sequences]
        try:
            logits = runner(pack(chunks, BlockTables(self._layout, cache.device)))
            sample(logits, [sequence.transcript for sequence in sequences])
        except torch.OutOfMemoryError:
            raise StartupError(
                f"a full step does not fit on {cache.device} beside the weights; lower "
                "--max-batch-tokens or --max-batch-size"
            ) from None
        return runner
