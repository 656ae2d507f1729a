"""The list of a run's items, and which of them are done."""

import json
import os
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from triptych_cli.batch.items import BatchItem, BatchStopped

NEW, FAILED_BEFORE, DONE = range(3)
SCHEMA = """
    PRAGMA cache_size = -256;  -- KiB
    CREATE TABLE items (key TEXT PRIMARY KEY, file TEXT, item BLOB, state INTEGER);
    CREATE INDEX by_file ON items (file);
"""


class BatchPlan:
    """A temporary database of the items. It is on disk, so memory does not grow with a batch."""

    def __init__(self) -> None:
        self.total = 0
        self._database = sqlite3.connect("")  # SQLite unlinks this file as soon as it is open
        self._database.executescript(SCHEMA)

    def add(self, item: BatchItem) -> None:
        if item.custom_id and (first := self.find(item.custom_id)):
            problem = f"its custom_id {item.custom_id!r:.200} is already that of {first[0].label}"
            item = replace(item, custom_id=None, problem=problem)
        key = _key(item.custom_id) if item.custom_id else str(self.total)
        row = (key, _key(item.name), pickle.dumps(item), NEW)
        self._database.execute("INSERT INTO items VALUES (?, ?, ?, ?)", row)
        self.total += 1

    def find(self, custom_id: str) -> tuple[BatchItem, int] | None:
        """The item and its state."""
        query = "SELECT item, state FROM items WHERE key = ?"
        row = self._database.execute(query, [_key(custom_id)]).fetchone()
        return (pickle.loads(row[0]), row[1]) if row else None

    def find_in_file(self, name: str) -> BatchItem | None:
        """Any item of the file with this relative path."""
        query = "SELECT item FROM items WHERE file = ?"
        row = self._database.execute(query, [_key(name)]).fetchone()
        return pickle.loads(row[0]) if row else None

    def count_in_file(self, name: str) -> int:
        query = "SELECT count(*) FROM items WHERE file = ?"
        return int(self._database.execute(query, [_key(name)]).fetchone()[0])

    def mark(self, custom_id: str, state: int) -> None:
        self._database.execute("UPDATE items SET state = ? WHERE key = ?", [state, _key(custom_id)])

    def pending(self) -> Iterator[BatchItem]:
        """Those that failed before come last, so that they cannot stop a run short of the rest."""
        query = "SELECT item FROM items WHERE state != ? ORDER BY state, file, rowid"
        return (pickle.loads(item) for [item] in self._database.execute(query, [DONE]))

    def close(self) -> None:
        self._database.close()


@contextmanager
def temporary_plan() -> Iterator[BatchPlan]:
    try:
        with closing(BatchPlan()) as plan:
            yield plan
    except* sqlite3.OperationalError as errors:
        # SQLite takes the first of these that it may write to.
        folders = [os.getenv("SQLITE_TMPDIR"), os.getenv("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp"]
        folder = next((each for each in folders if each and os.access(each, os.W_OK)), ".")
        cause = errors.exceptions[0]
    else:
        return
    raise BatchStopped(f"cannot write to the temporary folder {folder} (TMPDIR): {cause}")


def _key(text: str) -> str:
    """JSON can hold half of a surrogate pair, which SQLite refuses."""
    return json.dumps(text)
