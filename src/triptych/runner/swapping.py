"""Moves a preempted sequence's KV blocks to host memory, and back."""

from itertools import islice, zip_longest
from weakref import WeakValueDictionary

from torch import Tensor

from triptych.memory.pool import Pool
from triptych.runner.plan import AnySequence, SwapIn, SwapOut


class SwapSpace:
    """The host memory that holds preempted sequences' blocks. Each copy waits for the device."""

    def __init__(self, kv: Pool) -> None:
        self._kv = kv
        # By their keys, so that the many answers to a prompt save it only once.
        self.shared_blocks: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()

    def swap_out(self, swap: SwapOut[AnySequence]) -> None:
        saved = []
        for block, key in zip_longest(swap.blocks, swap.keys):
            contents = self.shared_blocks.get(key) if key else None
            if contents is None:
                contents = self._kv.rows[block].to("cpu", copy=True)
            if key:
                self.shared_blocks[key] = contents
            saved.append(contents)
        swap.sequence.swapped = saved

    def swap_in(self, swap: SwapIn[AnySequence]) -> None:
        sequence = swap.sequence
        blocks = zip(swap.blocks, sequence.swapped or (), strict=True)
        for block, contents in islice(blocks, swap.cached_blocks, None):
            self._kv.rows[block].copy_(contents)
        sequence.swapped = None
