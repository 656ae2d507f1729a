"""A few small steps, run by the stock runner and then by each fast one."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import Batch, pack
from triptych.runner.fast_paths import check_close
from triptych.runner.interface import Runner, RunnerInputs
from triptych.runner.plan import Chunk, SequenceData
from triptych.runner.sampling.transcript import Transcript
from triptych.runner.stock import StockRunner

# Ordinary text: on random tokens a trained model magnifies its rounding errors.
# Three prompts, so that a graph's batch is padded.
PROMPTS = (
    "The river rises in the hills to the north, and flows past three small towns before it reaches "
    "the sea. In spring it often floods the fields on both of its banks, and the farmers move "
    "their sheep to higher ground.",
    "A triptych is a painting in three panels, which are often hinged so that they can be folded.",
    "What is in this picture?",
)
LONGEST = 75
IMAGE_POSITIONS = (2, 3)


class SelfTest:
    """It overwrites the first rows of both pools, so run it before any request."""

    def __init__(self, inputs: RunnerInputs) -> None:
        self._cache = inputs.cache
        self._axes = inputs.family.position_axes
        self._prompts = self._share_out_blocks(
            map(inputs.family.processor.tokenizer.encode, PROMPTS)
        )
        self._image_positions: list[int] = []
        if (pool := inputs.embeddings) is not None:
            self._image_positions += IMAGE_POSITIONS[: len(pool)]
            # Words stand in for an image.
            token_ids = torch.tensor(self._prompts[0][0][-len(self._image_positions) :])
            words = inputs.model.get_decoder().embed_tokens(token_ids.to(pool.device))
            pool[: len(words)] = words.repeat(1, pool.shape[1] // words.shape[1])
        # Prompts from their start, prompts after a prefix, and then answers.
        self._steps = [
            self._batch(lambda length: (0, length // 2)),
            self._batch(lambda length: (length // 2, length - 1)),
            self._batch(lambda length: (length - 1, length)),
        ]
        self._expected = self._run(StockRunner(inputs))

    def passed(self, runner: Runner) -> Runner:
        """Keys and values count too: the worker that takes them over may run the plain path."""
        results = zip(("logits", "keys and values"), self._run(runner), self._expected, strict=True)
        for what, found, expected in results:
            check_close(what, found, expected)
        return runner

    def _run(self, runner: Runner) -> tuple[Tensor, Tensor]:
        self._cache[: max(table[0] for _, table in self._prompts) + 1] = torch.nan
        logits = torch.cat([runner(batch) for batch in self._steps])
        slots, size = torch.cat([each.slot_mapping for each in self._steps]), self._cache.shape[2]
        return logits, self._cache[slots // size, :, slots % size]

    def _share_out_blocks(self, encoded: Iterable[list[int]]) -> list[tuple[list[int], list[int]]]:
        """Token ids and block tables, cut down to what a very small pool can hold."""
        capacity, _, size = self._cache.shape[:3]
        used, prompts = 0, []
        for token_ids in encoded:
            if (length := min(len(token_ids), LONGEST, (capacity - used) * size)) >= 3:
                blocks = range(used, used := used - (-length // size))
                prompts.append((token_ids[:length], list(reversed(blocks))))
        return prompts

    def _batch(self, span_of: Callable[[int], tuple[int, int]]) -> Batch:
        chunks, size = [], self._cache.shape[2]
        for token_ids, block_table in self._prompts:
            start, end = span_of(len(token_ids))
            sequence = SequenceData(
                Transcript(token_ids[:end], end, SamplingParams(max_tokens=1, seed=0), frozenset()),
                prompt_positions=[list(range(axis, axis + end)) for axis in range(self._axes)],
                image_positions=self._image_positions,
                image_rows=list(range(len(self._image_positions))),
                block_table=block_table,
            )
            chunks.append(Chunk(sequence, start, end))
        return pack(chunks, size, self._cache.device)
