"""The embedding store keeps its promises over any history of writes, reads, restarts and kills."""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from triptych_encoder.store import KEPT_AFTER_EVICTION, EmbeddingStore

MODELS = st.sampled_from(["e" * 32, "f" * 32])
UNITS = st.integers(0, 7)
LIMITS = [2_000, 5_000, 8_000]  # a file has 500 to 2,300 bytes
STRANGERS = {"model.safetensors": bytes(9_000), "v1-notes.safetensors": b"mine"}


class Killed(BaseException):
    """The writer's process has ended."""


def key(unit):
    return bytes([unit] * 32)


def rows(model, unit):
    return torch.full((unit + 1, 64), float(unit + ord(model[0])))


@contextmanager
def killed_at(step):
    """Let `step` changes to the folder happen, tear the next if it is a file, and allow no more."""
    steps = iter(range(step, -100, -1))
    write_bytes = Path.write_bytes

    def mortal(change):
        def change_or_die(*arguments, **options):
            left = next(steps)
            if left > 0:
                return change(*arguments, **options)
            if left == 0 and change is write_bytes:
                path, content = arguments
                write_bytes(path, content[: len(content) // 2])
            raise Killed

        return change_or_die

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for owner, name in [(Path, "write_bytes"), (Path, "replace"), (Path, "unlink")]:
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        patch.setattr(os, "pwrite", mortal(os.pwrite))
        yield


class SharedStore(RuleBasedStateMachine):
    """Two models' encoders on one folder, beside a record of what the folder should hold."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.ledger = self.folder / "triptych.ledger"
        for name, content in STRANGERS.items():
            (self.folder / name).write_bytes(content)
        self.held = []  # (model, unit), the least recently used first
        self.torn = set()
        self.reopen(LIMITS[1])

    def teardown(self):
        shutil.rmtree(self.folder)

    def path(self, model, unit):
        return self.folder / f"v1-{model}-{key(unit).hex()}.safetensors"

    def size(self):
        return sum(self.path(*entry).stat().st_size for entry in self.held)

    def note_use(self, entry):
        self.held = [*(each for each in self.held if each != entry), entry]

    def note_write(self, entry, was_written):
        """Check that a write evicted only the oldest files, and no more of them than it needed."""
        others = [each for each in self.held if each != entry]
        kept = [each for each in others if self.path(*each).exists()]
        assert kept == others[len(others) - len(kept) :]
        self.held = [each for each in self.held if self.path(*each).exists()]
        if was_written:
            self.note_use(entry)
            self.torn.discard(entry)
            assert self.size() <= self.limit
            if kept != others:
                two_largest_files = 2 * 2_300  # the last one evicted, and the one replaced
                assert self.size() + two_largest_files > self.limit * KEPT_AFTER_EVICTION

    @rule(limit=st.sampled_from(LIMITS))
    def reopen(self, limit):
        self.limit = limit
        self.stores = {each * 32: EmbeddingStore(self.folder, limit, each * 32) for each in "ef"}

    @rule(model=MODELS, units=st.lists(UNITS, min_size=1, max_size=4))
    def put(self, model, units):
        for unit in units:
            self.stores[model].write(key(unit), rows(model, unit))
            fits = rows(model, unit).nbytes + 300 <= self.limit
            self.note_write((model, unit), was_written=fits)
            self.spread_dates()

    @rule(model=MODELS, unit=UNITS, steps=st.lists(st.integers(0, 4), min_size=2, unique=True))
    def be_killed_in_puts(self, model, unit, steps):
        path = self.path(model, unit)
        for step in steps:
            with killed_at(step):
                self.stores[model].write(key(unit), rows(model, unit))
            is_new = path.exists() and path.stat().st_mtime > len(self.held)
            self.note_write((model, unit), was_written=is_new)
            self.spread_dates()
            self.reopen(self.limit)
            self.a_whole_ledger_is_never_too_low()
            self.get(model, unit)

    @rule(model=MODELS, unit=UNITS)
    def get(self, model, unit):
        found = self.stores[model].read(key(unit), rows(model, unit).shape)
        if (model, unit) in set(self.held) - self.torn:
            assert torch.equal(found, rows(model, unit))
            assert self.path(model, unit).stat().st_mtime > len(self.held)
            self.note_use((model, unit))
            self.spread_dates()
        else:
            assert found is None

    @rule(model=MODELS)
    def clear(self, model):
        self.stores[model].clear()
        self.held = [entry for entry in self.held if entry[0] != model]
        self.spread_dates()

    @rule(index=st.integers(0, 20), length=st.integers(0, 400))
    def lose_the_end_of_a_file(self, index, length):
        """As a power cut can, after the rename."""
        if self.held:
            entry = self.held[index % len(self.held)]
            os.truncate(self.path(*entry), min(length, self.path(*entry).stat().st_size))
            self.torn.add(entry)
            self.spread_dates()

    @rule(content=st.sampled_from([None, b"", b"0" * 19, bytes(20), b"-" + b"0" * 18 + b"1"]))
    def lose_the_ledger(self, content):
        self.ledger.unlink(missing_ok=True)
        if content is not None:
            self.ledger.write_bytes(content)

    def spread_dates(self):
        """Date the files a second apart, since the file system's clock is too coarse."""
        for second, entry in enumerate(self.held):
            os.utime(self.path(*entry), (second, second))

    @invariant()
    def the_folder_holds_what_it_should(self):
        names = {path.name for path in self.folder.iterdir()} - {"triptych.partial"}
        ours = {self.path(*entry).name for entry in self.held}
        assert names - {self.ledger.name} == ours | STRANGERS.keys()

    @invariant()
    def a_whole_ledger_is_never_too_low(self):
        noted = self.ledger.read_bytes() if self.ledger.exists() else b""
        if len(noted) == 20 and noted.isdigit():
            assert int(noted) >= self.size()


TestSharedStore = SharedStore.TestCase
TestSharedStore.settings = settings(
    max_examples=25, stateful_step_count=30, deadline=None, derandomize=True, database=None
)
