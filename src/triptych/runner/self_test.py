"""A few small steps, run by the stock runner and then by each fast one."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import Batch, pack
from triptych.runner.block_tables import BlockTables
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
MAX_PROMPT_TOKENS = 75
IMAGE_POSITIONS = (2, 3)


class SelfTestPrompt(NamedTuple):
    """One of the self-test's prompts, and the KV blocks that it is given."""

    token_ids: list[int]
    block_table: list[int]


class SelfTest:
    """A comparison of a fast runner with the stock one, on three small steps.

    It overwrites the first KV blocks and embedding rows, so run it before any request.
    """

    def __init__(self, inputs: RunnerInputs) -> None:
        self._cache = inputs.cache
        self._block_size = inputs.cache.shape[2]
        self._axes = inputs.family.position_axes
        tokenizer = inputs.family.processor.tokenizer
        self._prompts = self._assign_blocks(map(tokenizer.encode, PROMPTS))
        self._image_positions = self._write_image(inputs)
        # Prompts from their start, prompts after a prefix, and then answers.
        self._steps = [
            self._batch(lambda length: (0, length // 2)),
            self._batch(lambda length: (length // 2, length - 1)),
            self._batch(lambda length: (length - 1, length)),
        ]
        self._expected_logits, self._expected_kv = self._run(StockRunner(inputs))

    def check(self, runner: Runner) -> Runner:
        """Return the runner if its results match the stock runner's, and raise if not.

        Keys and values count too: the worker that takes them over may run the plain path.
        """
        logits, kv = self._run(runner)
        check_close("logits", logits, self._expected_logits)
        check_close("keys and values", kv, self._expected_kv)
        return runner

    def _run(self, runner: Runner) -> tuple[Tensor, Tensor]:
        """Return the logits of all the steps, and the keys and values that they stored."""
        last_block = max(prompt.block_table[0] for prompt in self._prompts)
        self._cache[: last_block + 1] = torch.nan
        logits = torch.cat([runner(batch) for batch in self._steps])
        slots = torch.cat([batch.slot_mapping for batch in self._steps])
        return logits, self._cache[slots // self._block_size, :, slots % self._block_size]

    def _assign_blocks(self, encoded: Iterable[list[int]]) -> list[SelfTestPrompt]:
        """Give each prompt its blocks, and cut it down to what a very small pool can hold."""
        prompts = []
        used = 0
        for token_ids in encoded:
            space_left = (len(self._cache) - used) * self._block_size
            length = min(len(token_ids), MAX_PROMPT_TOKENS, space_left)
            if length < 3:  # each of the three steps needs a token
                continue
            blocks = range(used, used + math.ceil(length / self._block_size))
            prompts.append(SelfTestPrompt(token_ids[:length], list(reversed(blocks))))
            used += len(blocks)
        return prompts

    def _write_image(self, inputs: RunnerInputs) -> list[int]:
        """Fill the first embedding rows with words that stand in for an image.

        Returns the positions in each prompt that read those rows.
        """
        pool = inputs.embeddings
        if pool is None:
            return []
        positions = list(IMAGE_POSITIONS[: len(pool)])
        token_ids = torch.tensor(self._prompts[0].token_ids[-len(positions) :])
        words = inputs.model.get_decoder().embed_tokens(token_ids.to(pool.device))
        pool[: len(words)] = words.repeat(1, pool.shape[1] // words.shape[1])
        return positions

    def _batch(self, span_of: Callable[[int], tuple[int, int]]) -> Batch:
        """Pack one chunk of each prompt. `span_of` gives its start and end from the length."""
        chunks = []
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
        return pack(chunks, BlockTables(self._block_size, self._cache.device))
