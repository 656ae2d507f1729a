"""Replays decode steps from CUDA graphs, one for each of a few batch sizes."""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from triptych.runner.batch import Batch
from triptych.runner.experts import expert_layers, has_grouped_product
from triptych.runner.interface import Runner, RunnerInputs

DeviceWork = Callable[[], object]
LARGEST_BUCKET = 512  # past this, launching kernels is a small part of a step
# Without a grouped matrix product, a graph holds a copy of each token's experts: about 100 MB.
LARGEST_BUCKET_OF_COPIED_EXPERTS = 16


def largest_graph(inputs: RunnerInputs, most_sequences: int) -> int:
    """The most sequences that a graph of this model may have on its GPU."""
    if not (inputs.cache.is_cuda and expert_layers(inputs.model)) or has_grouped_product(inputs):
        return most_sequences
    return min(most_sequences, LARGEST_BUCKET_OF_COPIED_EXPERTS)


def bucket_sizes(most: int) -> list[int]:
    """Return the batch sizes that get a graph. A batch is padded up to the next of them."""
    most = min(most, LARGEST_BUCKET)
    return [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]


class GraphRecorder:
    """A recorder of CUDA graphs: given some work, it returns a function that replays it.

    Its graphs share their memory, so only one may run at a time.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: DeviceWork) -> DeviceWork:
        work()  # kernels are compiled and workspaces allocated at first use
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # By default a CUDA call on any other thread, such as NIXL's, would spoil the capture.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                work()
        finally:
            torch.cuda.set_stream(stream)  # torch does not, if the capture fails as it ends
        return graph.replay


class GraphRunner:
    """A runner that replays decode steps from graphs of `step`, and passes it all other batches.

    Recording overwrites the first row of the KV pool, so make it before any request runs.
    """

    def __init__(
        self,
        step: Runner,
        inputs: RunnerInputs,
        most_sequences: int,
        record: Callable[[DeviceWork], DeviceWork],
    ) -> None:
        device = inputs.cache.device
        blocks, _, block_size = inputs.cache.shape[:3]
        context = inputs.model.get_decoder().config.max_position_embeddings
        self._step = step
        self._sizes = bucket_sizes(largest_graph(inputs, most_sequences))
        largest = self._sizes[-1]
        zeros = partial(torch.zeros, dtype=torch.long, device=device)
        # A graph reads these addresses for ever. Each sequence has a column: its token id, its
        # slot, its context length, and then its position along each axis.
        self._columns = zeros(3 + inputs.family.position_axes, largest)
        self._columns[2] = 1
        most_blocks = min(blocks, math.ceil(context / block_size))
        self._tables = zeros(largest, most_blocks)
        lanes, state_rows = inputs.layout.lanes, inputs.layout.state_rows
        self._window_tables = zeros(lanes, largest, most_blocks) if lanes else None
        self._state_rows = zeros(largest, state_rows) if state_rows else None
        self._arange = torch.arange(largest + 1, device=device)
        self._logits = step(self._fixed_batch(largest))
        # Largest first, so that the others fit in its memory.
        self._replays = {size: record(partial(self._run, size)) for size in reversed(self._sizes)}

    def __call__(self, batch: Batch) -> Tensor:
        has_only_answers = len(batch.logit_indices) == len(batch.token_ids)
        if batch.drafting and has_only_answers and batch.state_rows is None:
            batch = batch.token_by_token()
        count = len(batch.query_lengths)
        reads_a_prompt = (
            len(batch.token_ids) > count
            or len(batch.image_rows)
            or batch.blank_state_rows is not None
        )
        if reads_a_prompt or batch.adapters or count > self._sizes[-1]:
            return self._step(batch)
        size = self._sizes[bisect_left(self._sizes, count)]
        self._copy_inputs(batch, count, size)
        self._replays[size]()
        return self._logits.index_select(0, batch.logit_indices)

    def without_graphs(self) -> Runner:
        """A runner that launches the very kernels which the graphs hold, on the same tensors."""
        plain = copy.copy(self)
        plain._replays = {size: partial(self._run, size) for size in self._sizes}
        return plain

    def _copy_inputs(self, batch: Batch, count: int, size: int) -> None:
        """Write `count` sequences into the tensors that the graphs read, padded to `size`."""
        fields = torch.stack((batch.token_ids, batch.slot_mapping, batch.context_ends))
        columns = torch.cat((fields, batch.positions))
        width = batch.block_tables.shape[1]
        # Each pair has the sequences along its first axis.
        copies = [(self._columns.T, columns.T), (self._tables[:, :width], batch.block_tables)]
        if self._window_tables is not None and batch.window_tables is not None:
            fixed = self._window_tables[:, :, :width]
            copies.append((fixed.transpose(0, 1), batch.window_tables.transpose(0, 1)))
        if self._state_rows is not None and batch.state_rows is not None:
            copies.append((self._state_rows, batch.state_rows))
        # Padding repeats the shortest sequence: it stores the same values in the same places.
        shortest = batch.context_lengths.index(min(batch.context_lengths))
        for fixed, given in copies:
            fixed[:count] = given
            fixed[count:size] = given[shortest]

    def _run(self, size: int) -> None:
        self._logits[:size] = self._step(self._fixed_batch(size))

    def _fixed_batch(self, size: int) -> Batch:
        """Return a batch of `size` sequences, made of the tensors that the graphs read."""
        columns = self._columns[:, :size]
        empty = self._arange[:0]
        return Batch(
            token_ids=columns[0],
            slot_mapping=columns[1],
            context_ends=columns[2],
            positions=columns[3:],
            block_tables=self._tables[:size],
            query_lengths=[1] * size,
            context_lengths=[],  # a graph would fix them, so its step must read `context_ends`
            query_starts=self._arange[: size + 1],
            image_indices=empty,
            image_rows=empty,
            logit_indices=self._arange[:size],
            window_tables=None if self._window_tables is None else self._window_tables[:, :size],
            state_rows=None if self._state_rows is None else self._state_rows[:size],
        )
