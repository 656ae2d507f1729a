"""A few steps of each kind, which a fast runner must get right before it serves."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, cycle, islice, pairwise

import torch
from torch import Tensor

from triptych.memory.layout import CacheLayout
from triptych.protocol.sampling_params import SamplingParams
from triptych.runner.batch import Batch, pack
from triptych.runner.block_tables import BlockTables
from triptych.runner.fast_paths import check_close
from triptych.runner.hf import HfRunner
from triptych.runner.interface import Runner, RunnerInputs
from triptych.runner.plan import Chunk, SequenceData
from triptych.runner.sampling.transcript import Transcript

# Ordinary text: on random tokens a trained model magnifies its rounding errors.
PROMPTS = (
    "The river rises in the hills to the north, and flows past three small towns before it reaches "
    "the sea. In spring it often floods the fields on both of its banks, and the farmers move "
    "their sheep to higher ground.",
    "A triptych is a painting in three panels, which are often hinged so that they can be folded.",
    "What is in this picture?",
)
PROMPT_TOKENS = 75
SHORTEST_PROMPT = 4  # so that each of its steps has a token
IMAGE_POSITIONS = range(2, 4)


class SelfTest:
    """A comparison of a fast runner with the HF one.

    It overwrites the first KV blocks and embedding rows, so run it before any request.
    """

    def __init__(
        self, inputs: RunnerInputs, sequences: int = len(PROMPTS), longest: int = PROMPT_TOKENS
    ) -> None:
        """It has as many `sequences`, and as long a first one, as the pool can hold."""
        self._cache = inputs.cache
        self.precision = inputs.cache.dtype  # whose tolerance applies
        self._layout = inputs.layout
        self._axes = inputs.family.position_axes
        first, *others = map(inputs.family.processor.tokenizer.encode, PROMPTS)
        # The rest are short, and only there to fill a batch.
        fillers = (first[at % 20 :][:SHORTEST_PROMPT] for at in range(sequences))
        longest = min(longest, inputs.family.text_config.max_position_embeddings)
        prompts = [list(islice(cycle(first), longest)), *(each[:PROMPT_TOKENS] for each in others)]
        self._rows_used = 0
        self._prompts = self._assign_rows(islice(chain(prompts, fillers), max(sequences, 3)))
        self._write_image(inputs)
        self._steps = list(map(self._pack, self._plan()))
        self._expected = self._run(HfRunner(inputs))

    def check(self, runner: Runner, reference: Runner | None = None) -> Runner:
        """Return the runner if its results match the HF runner's or a reference's, or raise.

        Keys and values count too: the worker that takes them over may run the plain path.
        """
        expected_logits, expected_kv = self._run(reference) if reference else self._expected
        logits, kv = self._run(runner)
        check_close("logits", logits, expected_logits, self.precision)
        check_close("keys and values", kv, expected_kv, self.precision)
        return runner

    def logits(self, runner: Runner) -> Tensor:
        """Run the steps. A runner that compares its own parts needs no more than this."""
        self._cache[: self._rows_used] = torch.nan
        return torch.cat([runner(batch) for batch in self._steps])

    def prompts_step(self, tokens: int) -> Batch:
        """A step of just so many tokens. Its prompts are all the first, so they share its rows."""
        first = self._prompts[0]
        whole, rest = divmod(tokens, len(first))
        ends = filter(None, [*[len(first)] * whole, rest])
        return self._pack([Chunk(replace(first), 0, end) for end in ends])

    def _pack(self, chunks: list[Chunk[SequenceData]]) -> Batch:
        return pack(chunks, BlockTables(self._layout, self._cache.device))

    def _run(self, runner: Runner) -> tuple[Tensor, Tensor]:
        """Return the logits of all the steps, and the keys and values that they stored."""
        logits = self.logits(runner)
        slots = torch.cat([batch.slot_mapping for batch in self._steps])
        size, layers = self._layout.block_size, len(self._layout.full_layers)
        return logits, self._cache[slots // size, :layers, slots % size]

    def _plan(self) -> list[list[Chunk[SequenceData]]]:
        """New prompts, a prompt after a prefix, an answer beside prompts, answers, and one."""
        first, *others = self._prompts
        end = len(first)
        cuts = [0, end // 2 - 1, end - 3, end - 2, end - 1, end]
        begun, continued, beside, among, alone = (Chunk(first, *span) for span in pairwise(cuts))
        steps = [
            [begun, *(Chunk(each, 0, len(each) // 2) for each in others)],
            [continued] if continued.end > continued.start else [],
            [beside, *(Chunk(each, len(each) // 2, len(each) - 1) for each in others)],
            [among, *(Chunk(each, len(each) - 1, len(each)) for each in others)],
            [alone],
        ]
        return [step for step in steps if step]

    def _assign_rows(self, encoded: Iterable[list[int]]) -> list[SequenceData]:
        """Give each prompt its rows, and cut it down to what a small pool can hold."""
        layout, prompts = self._layout, []
        for token_ids in encoded:
            rows_left = len(self._cache) - self._rows_used - layout.state_rows
            space_left = rows_left // (1 + layout.lanes) * layout.block_size
            if (length := min(len(token_ids), space_left)) < SHORTEST_PROMPT:
                break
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
