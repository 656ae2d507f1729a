"""A few small steps, run by the HF runner and then by each fast one."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from triptych.memory.layout import CacheLayout
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.attention.paged import PagedAttention
from triptych.runner.batch import Batch, pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.fast_paths import check_close
from triptych.runner.hf import HfRunner
from triptych.runner.interface import AttentionFactory, Runner, RunnerInputs, StepAttention
from triptych.runner.plan import Chunk, SequenceData
from triptych.runner.sampling.transcript import Transcript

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
IMAGE_POSITIONS = range(2, 4)


class SelfTest:
    """A comparison of a fast runner with the HF one, on three small steps.

    It overwrites the first KV blocks and embedding rows, so run it before any request.
    """

    def __init__(self, inputs: RunnerInputs) -> None:
        self._cache = inputs.cache
        self._layout = inputs.layout
        self._axes = inputs.family.position_axes
        tokenizer = inputs.family.processor.tokenizer
        self._rows_used = 0
        self._prompts = self._assign_rows(map(tokenizer.encode, PROMPTS))
        self._write_image(inputs)
        # Prompts from their start, prompts after a prefix, and then answers.
        self._steps = [
            self._batch(lambda length: (0, length // 2)),
            self._batch(lambda length: (length // 2, length - 1)),
            self._batch(lambda length: (length - 1, length)),
        ]
        self._expected = self._run(HfRunner(inputs))

    def check(self, runner: Runner, reference: Runner | None = None) -> Runner:
        """Return the runner if its results match the HF runner's or a reference's, or raise.

        Keys and values count too: the worker that takes them over may run the plain path.
        """
        expected_logits, expected_kv = self._run(reference) if reference else self._expected
        logits, kv = self._run(runner)
        check_close("logits", logits, expected_logits)
        check_close("keys and values", kv, expected_kv)
        return runner

    def _run(self, runner: Runner) -> tuple[Tensor, Tensor]:
        """Return the logits of all the steps, and the keys and values that they stored."""
        self._cache[: self._rows_used] = torch.nan
        logits = torch.cat([runner(batch) for batch in self._steps])
        slots = torch.cat([batch.slot_mapping for batch in self._steps])
        size, layers = self._layout.block_size, len(self._layout.full_layers)
        return logits, self._cache[slots // size, :layers, slots % size]

    def _assign_rows(self, encoded: Iterable[list[int]]) -> list[SequenceData]:
        """Give each prompt its rows, and cut it down to what a very small pool can hold."""
        layout, prompts = self._layout, []
        for token_ids in encoded:
            rows_left = len(self._cache) - self._rows_used - layout.state_rows
            space_left = rows_left // (1 + layout.lanes) * layout.block_size
            length = min(len(token_ids), MAX_PROMPT_TOKENS, space_left)
            if length < 3:  # each of the three steps needs a token
                continue
            rows = range(self._rows_used, self._rows_used + layout.unslid_rows(length))
            prompts.append(trial_sequence(token_ids[:length], self._axes, layout, reversed(rows)))
            self._rows_used = rows.stop
        return prompts

    def _write_image(self, inputs: RunnerInputs) -> None:
        """Put an image in each prompt, and fill its embedding rows with words."""
        pool = inputs.embeddings
        if pool is None:
            return
        positions = IMAGE_POSITIONS[: len(pool)]
        token_ids = torch.tensor(self._prompts[0].transcript.token_ids[-len(positions) :])
        words = inputs.model.get_decoder().embed_tokens(token_ids.to(pool.device))
        pool[: len(words)] = words.repeat(1, pool.shape[1] // words.shape[1])
        for prompt in self._prompts:
            prompt.image_spans, prompt.image_positions = [positions], list(positions)
            prompt.image_rows = list(range(len(positions)))

    def _batch(self, span_of: Callable[[int], tuple[int, int]]) -> Batch:
        """Pack one chunk of each prompt. `span_of` gives its start and end from the length."""
        chunks = [Chunk(prompt, *span_of(len(prompt))) for prompt in self._prompts]
        return pack(chunks, BlockTables(self._layout, self._cache.device))


def compared_with_plain(attention: AttentionFactory) -> AttentionFactory:
    """Attention that checks each of a kernel's results, and then goes on with the plain one.

    In 16 bits, later layers magnify a difference in the last bit, or choose other experts for it.
    The logits of a right kernel can then lie as far off as those of a wrong one.
    """

    def for_step(cache: Tensor, batch: Batch) -> StepAttention:
        kernel, plain = attention(cache, batch), PagedAttention(cache, batch)

        def attend(*arguments: Any, **options: Any) -> Tensor:
            found, expected = kernel(*arguments, **options), plain(*arguments, **options)
            check_close("outputs", found, expected)
            return expected

        return attend

    return for_step


def trial_sequence(
    token_ids: list[int], axes: int, layout: CacheLayout, rows: Iterator[int]
) -> SequenceData:
    """A prompt that runs with no scheduler, and takes `layout.unslid_rows` of `rows`."""
    length = len(token_ids)
    blocks = range(layout.blocks(length))
    return SequenceData(
        Transcript(token_ids, length, SamplingParams(max_tokens=1, seed=0), frozenset()),
        prompt_positions=[list(range(axis, axis + length)) for axis in range(axes)],
        block_table=[next(rows) for _ in blocks],
        window_table={at: list(islice(rows, layout.lanes)) for at in blocks},
        state_rows=array("q", islice(rows, layout.state_rows)),
    )
