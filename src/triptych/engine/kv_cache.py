"""Gives sequences their rows of the KV pool, and offers what they compute to the prefix cache."""

from array import array
from itertools import islice

from triptych.engine.prefix_cache import (
    CachedPrefix,
    find_blocks,
    find_prefix,
    snapshot_key,
    window_key,
)
from triptych.engine.sequence import Sequence
from triptych.engine.snapshots import is_snapshot_due, prompt_snapshot_points
from triptych.memory.allocator import Allocator
from triptych.memory.layout import CacheLayout
from triptych.runner.plan import Chunk


class KvCacheManager:
    """The bookkeeping of each sequence's blocks, window and recurrent state.

    The scheduler decides who runs, and asks this what that takes.
    """

    def __init__(self, rows: Allocator, layout: CacheLayout, step_tokens: int) -> None:
        self._rows = rows
        self._layout = layout
        self._block_size = layout.block_size
        self._own_window_blocks = layout.own_window_blocks(step_tokens)

    # Admission

    def try_admit(self, sequence: Sequence) -> bool:
        """Give a waiting sequence its cached prefix and its own rows, if there are enough.

        Raises `Unavailable` if there never will be.
        """
        layout = self._layout
        prefix = self._cached_prefix(sequence)
        # Rows that are filled from elsewhere begin at the window; computed ones, after the prefix.
        first_own = len(prefix.blocks)
        if sequence.stored_tokens is not None:
            first_own = layout.window_blocks(sequence.stored_tokens).start
        window_end = min(layout.blocks(sequence.length), first_own + self._own_window_blocks)
        own_window = range(first_own, window_end) if layout.lanes else range(0)
        own_blocks = layout.blocks(sequence.length) - len(prefix.blocks)
        missing = own_blocks + len(own_window) * layout.lanes + layout.state_rows
        shared = prefix.rows
        if missing + self._rows.count_idle(shared) > self._rows.free:
            self._rows.check_within_reach(missing + len(shared))
            return False

        self._rows.retain(shared)
        sequence.block_table = prefix.blocks + self._rows.allocate(own_blocks)
        sequence.window_table = dict(prefix.window_table)
        sequence.window_start = min(prefix.window_table, default=first_own)
        sequence.first_own_window_block = sequence.cached_window_end = first_own
        self._add_window_blocks(sequence, own_window)
        sequence.state_rows = array("q", self._rows.allocate(layout.state_rows))
        sequence.snapshot = prefix.snapshot
        sequence.cached_blocks = len(prefix.blocks)
        sequence.computed = sequence.stored_tokens or prefix.tokens
        if layout.state_rows:
            points = prompt_snapshot_points(sequence, prefix.matched_tokens, self._block_size)
            sequence.snapshot_points = points
        return True

    def _cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        token_ids = sequence.transcript.token_ids
        if sequence.stored_tokens is None:
            if sequence.reader and sequence.reader.reads_every_token:
                return CachedPrefix()
            return find_prefix(self._rows, self._layout, sequence.keys, token_ids)
        # Its window and state come with it. It must not write into a shared block.
        blocks = find_blocks(self._rows, sequence.keys, token_ids)
        del blocks[sequence.stored_tokens // self._block_size :]
        return CachedPrefix(len(blocks) * self._block_size, blocks)

    def adopt(self, sequence: Sequence, rows: list[int], tokens: int) -> None:
        """Take over the rows that another sequence of this pool has stored, with no copy.

        The state is only read, as a snapshot, since a transfer of it may still be under way.
        """
        sequence.computed = tokens
        self._rows.retain(rows)
        remaining = iter(rows)
        sequence.block_table = list(islice(remaining, self._layout.blocks(tokens)))
        window = self._layout.window_blocks(tokens)
        sequence.window_table = {at: list(islice(remaining, self._layout.lanes)) for at in window}
        sequence.window_start = window.start
        sequence.first_own_window_block = sequence.cached_window_end = window.start
        sequence.snapshot = list(remaining)

    def stored_rows(self, sequence: Sequence) -> list[int]:
        """The rows that hold its computed tokens: its blocks, its window and then its state."""
        tokens = sequence.computed
        rows = sequence.block_table[: self._layout.blocks(tokens)]
        for at in self._layout.window_blocks(tokens):
            rows += sequence.window_table[at]
        return [*rows, *(sequence.snapshot or sequence.state_rows)]

    # Steps

    def that_may_need_rows(self, running: list[Sequence]) -> list[Sequence]:
        """Most of a step's sequences need nothing, and a call for each would cost a large batch."""
        if not self._layout.has_only_blocks:
            return list(running)
        return [each for each in running if each.length > len(each.block_table) * self._block_size]

    def that_may_need_a_commit(self, chunks: list[Chunk[Sequence]]) -> list[Chunk[Sequence]]:
        if not self._layout.has_only_blocks:
            return chunks
        size = self._block_size
        return [each for each in chunks if each.end // size > each.sequence.cached_blocks]

    def longest_draft(self, sequence: Sequence) -> int:
        """With a recurrent state, a draft stops where a snapshot may be due."""
        room = sequence.final_length - sequence.length - 1
        return min(room, -sequence.length % self._block_size) if self._layout.state_rows else room

    def try_grow(self, sequence: Sequence, drafted: int = 0) -> bool:
        """Give a running sequence the rows for its next tokens, if there are enough."""
        layout = self._layout
        end = layout.blocks(sequence.length + drafted)
        blocks = max(0, end - len(sequence.block_table))  # a rejected draft leaves spare ones
        window = self._missing_window_blocks(sequence, end)
        state = layout.state_rows - len(sequence.state_rows)
        missing = blocks + len(window) * layout.lanes + state
        if not missing:
            return True
        if missing > self._rows.free:
            return False
        sequence.block_table += self._rows.allocate(blocks)
        self._add_window_blocks(sequence, window)
        sequence.state_rows.extend(self._rows.allocate(state))
        return True

    def chunk_end(self, sequence: Sequence, budget: int) -> int:
        """Where a prompt's next chunk ends, given how many tokens the step can take."""
        start = sequence.computed
        limit = min(sequence.length, sequence.loaded)
        if self._layout.lanes:
            limit = min(limit, sequence.window_end * self._block_size)
        limit = min([limit, *(point for point in sequence.snapshot_points if point > start)])
        end = min(limit, start + budget)
        if self._layout.bidirectional_tokens:
            # An image's tokens see each other, so they run together even if that passes the budget.
            for image in sequence.image_spans:
                if max(start, image.start) < end < image.stop:
                    leads_the_chunk = image.start <= start and image.stop <= limit
                    return image.stop if leads_the_chunk else max(start, image.start)
        return end

    def plan_snapshots(self, chunks: list[Chunk[Sequence]]) -> None:
        """Tell each chunk which snapshot it starts from, and where it is to leave one."""
        count = self._layout.state_rows
        for chunk in chunks if count else ():
            sequence = chunk.sequence
            chunk.restore_from, sequence.snapshot = sequence.snapshot, []
            is_due = is_snapshot_due(sequence, chunk.end, self._block_size, len(chunks))
            if is_due and count <= self._rows.free:
                chunk.save_to = self._rows.allocate(count)
                if chunk.end >= sequence.transcript.prompt_length:
                    sequence.answer_snapshot_at = chunk.end

    def commit(self, chunk: Chunk[Sequence], is_sound: bool) -> None:
        """After a chunk has run, cache what it has filled if that is sound, and free the rest."""
        sequence = chunk.sequence
        if is_sound and chunk.end // self._block_size > sequence.cached_blocks:
            token_ids = sequence.transcript.token_ids
            for key in sequence.keys.of(token_ids, chunk.end, sequence.cached_blocks):
                self._rows.remember(key, [sequence.block_table[sequence.cached_blocks]])
                sequence.cached_blocks += 1
        if is_sound and self._layout.lanes:
            self._slide_window(sequence, chunk.end)
        if chunk.save_to and chunk.end % self._block_size:  # it holds a draft that was rejected
            sequence.answer_snapshot_at = 0
        elif is_sound and chunk.save_to:
            self._cache_snapshot(chunk)
        if chunk.restore_from or chunk.save_to:
            self._rows.release([*chunk.restore_from, *chunk.save_to])

    def free(self, sequence: Sequence) -> None:
        window_rows = [row for lanes in sequence.window_table.values() for row in lanes]
        own_state, snapshot = sequence.state_rows, sequence.snapshot
        self._rows.release([*sequence.block_table, *window_rows, *own_state, *snapshot])
        sequence.block_table, sequence.window_table = [], {}
        sequence.state_rows, sequence.snapshot = array("q"), []

    def _cache_snapshot(self, chunk: Chunk[Sequence]) -> None:
        sequence = chunk.sequence
        last_block = chunk.end // self._block_size - 1
        for key in sequence.keys.of(sequence.transcript.token_ids, chunk.end, last_block):
            self._rows.remember(snapshot_key(key), chunk.save_to)
            if chunk.end >= sequence.transcript.prompt_length:
                # Only an answer's newest snapshot is kept, or long answers would flush the cache.
                self._rows.forget(sequence.answer_snapshot_key)
                sequence.answer_snapshot_key = snapshot_key(key)

    # Windows

    def _missing_window_blocks(self, sequence: Sequence, end: int) -> range:
        if not self._layout.lanes:
            return range(0)
        if not sequence.is_answering:
            first_own = max(sequence.window_start, sequence.first_own_window_block)
            end = min(end, first_own + self._own_window_blocks)
        return range(sequence.window_end, end)

    def _add_window_blocks(self, sequence: Sequence, numbers: range) -> None:
        for at in numbers:
            sequence.window_table[at] = self._rows.allocate(self._layout.lanes)

    def _slide_window(self, sequence: Sequence, tokens: int) -> None:
        """Cache the window blocks that are full after `tokens`, and free those left behind."""
        start = self._layout.window_blocks(tokens).start
        # A long prompt gets its next window blocks by freeing its last, so it must be their only
        # holder until then.
        has_all = sequence.window_end >= self._layout.blocks(sequence.transcript.prompt_length)
        shareable_tokens = tokens if has_all else start * self._block_size
        token_ids = sequence.transcript.token_ids
        for key in sequence.keys.of(token_ids, shareable_tokens, sequence.cached_window_end):
            self._rows.remember(window_key(key), sequence.window_table[sequence.cached_window_end])
            sequence.cached_window_end += 1
        while sequence.window_start < start:
            self._rows.release(sequence.window_table.pop(sequence.window_start))
            sequence.window_start += 1
