"""What each layer of a language model stores, and where that lies in the rows of the KV pool.

The pool has rows of one size, so that one allocator, one kind of lease and one transfer serve every
model. A row holds one of three things:

- a block: `block_size` tokens' keys and values, for all the layers with full attention;
- one lane of a window block: as many tokens, for as many windowed layers as fit in a row;
- a piece of a sequence's recurrent state.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

STATE_ITEM_BYTES = 4  # a recurrent state is float32 in any model, since its errors add up


@dataclass(frozen=True)
class FullKv:
    """A layer that keeps the keys and values of every token."""

    kv_heads: int
    head_size: int
    is_bidirectional: bool = False  # an image's tokens see each other here, as in its windows


@dataclass(frozen=True)
class WindowKv:
    """A layer that keeps the keys and values of only the last `window` tokens."""

    kv_heads: int
    head_size: int
    window: int
    # If an image's tokens all see each other in this layer, the most that one image has.
    bidirectional_tokens: int = 0


@dataclass(frozen=True)
class SharedKv:
    """A layer that keeps nothing, and reads the keys and values of an earlier one."""

    source_layer: int


@dataclass(frozen=True)
class RecurrentState:
    """A layer that keeps no tokens, only two tensors that sum up all of them."""

    module: str  # the attribute of the HF decoder layer that updates them
    convolution_shape: tuple[int, ...]
    recurrent_shape: tuple[int, ...]

    @property
    def sizes(self) -> tuple[int, int]:
        return math.prod(self.convolution_shape), math.prod(self.recurrent_shape)


LayerCache = FullKv | WindowKv | SharedKv | RecurrentState
Kind = TypeVar("Kind", FullKv, WindowKv, RecurrentState)


class CacheLayout:
    """The arithmetic that turns a model's layers into rows of the KV pool.

    The layers of one kind form a group, and are all alike. There is always a `FullKv` group.
    """

    def __init__(self, layers: Sequence[LayerCache], block_size: int, item_bytes: int) -> None:
        self.layers = layers
        self.block_size = block_size
        full, self.full_layers = _group(layers, FullKv)
        self.window_kv, self.window_layers = _group(layers, WindowKv)
        self.state, self.state_layers = _group(layers, RecurrentState)
        if full is None:
            raise ValueError("no layer has full attention")

        self.is_full_bidirectional = full.is_bidirectional

        # A row is padded, if need be, so that it divides into a windowed layer's entries too.
        padded_layers = len(self.full_layers)
        width = full.kv_heads * full.head_size
        self.window = self.lanes = self.layers_per_lane = self.bidirectional_tokens = 0
        if windowed := self.window_kv:
            window_width = windowed.kv_heads * windowed.head_size
            while padded_layers * width < window_width or (
                padded_layers * width * block_size % window_width
            ):
                padded_layers += 1
            self.window = windowed.window
            self.bidirectional_tokens = windowed.bidirectional_tokens
            self.layers_per_lane = padded_layers * width // window_width
            self.lanes = math.ceil(len(self.window_layers) / self.layers_per_lane)
        # All layers of a block lie together, so that a block moves as one run of bytes.
        self.block_shape = padded_layers, block_size, 2, full.kv_heads, full.head_size
        self.row_bytes = math.prod(self.block_shape) * item_bytes
        state_items = sum(self.state.sizes) * len(self.state_layers) if self.state else 0
        self.state_rows = math.ceil(state_items * STATE_ITEM_BYTES / self.row_bytes)

    @property
    def has_only_blocks(self) -> bool:
        return not (self.lanes or self.state_rows)

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def window_blocks(self, tokens: int) -> range:
        """The numbers of the window blocks that a sequence needs to go on after `tokens`."""
        if not self.lanes:
            return range(0)
        return range(max(0, tokens - self.window + 1) // self.block_size, self.blocks(tokens))

    def stored_rows(self, tokens: int) -> int:
        """How many rows it takes to hand over, or to swap out, a sequence after `tokens`."""
        return self.blocks(tokens) + self.lanes * len(self.window_blocks(tokens)) + self.state_rows

    def unslid_rows(self, tokens: int) -> int:
        """How many rows a sequence of `tokens` takes if it keeps every window block."""
        return self.blocks(tokens) * (1 + self.lanes) + self.state_rows

    def own_window_blocks(self, step_tokens: int) -> int:
        """The window blocks that a sequence gets while it reads a long prompt.

        They hold the window and one step's tokens, each of which may begin inside a block.
        """
        return self.blocks(self.window + max(step_tokens, self.bidirectional_tokens)) + 2

    def most_rows(self, tokens: int, step_tokens: int) -> int:
        """The most rows that a sequence of `tokens` ever holds.

        Beside its own window and state, it holds for a while those that it found in the cache.
        """
        window_blocks = self.own_window_blocks(step_tokens) + self.blocks(self.window)
        blocks = self.blocks(tokens)
        return blocks + self.lanes * min(blocks, window_blocks) + 2 * self.state_rows

    def longest_sequence(self, rows: int, step_tokens: int) -> int:
        """The most tokens that one sequence can have in a pool of `rows`."""
        lengths = range(1, rows * self.block_size + 1)
        return bisect_right(lengths, rows, key=lambda tokens: self.most_rows(tokens, step_tokens))


def _group(layers: Sequence[LayerCache], kind: type[Kind]) -> tuple[Kind | None, list[int]]:
    """Return what the layers of one kind store, and their indices."""
    members = {index: layer for index, layer in enumerate(layers) if isinstance(layer, kind)}
    if len(set(members.values())) > 1:
        raise ValueError(f"its layers differ in shape: {set(members.values())}")
    return next(iter(members.values()), None), list(members)
