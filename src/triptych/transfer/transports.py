"""Finds out which transport UCX chose for a peer. Its fall-back to TCP is otherwise silent.

NIXL has no call for this, so UCX is told to log its choices to a file in memory.
"""

import ctypes
import logging
import os
import re
import threading
from collections import defaultdict
from functools import cache

logger = logging.getLogger(__name__)

UNKNOWN = "unknown"
FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE = 1, 2  # from linux/falloc.h
USERS_OWN_LOGGING = ("UCX_LOG_FILE", "UCX_LOG_LEVEL", "UCX_PROTO_INFO")
TABLE_OWNER = re.compile(r"\| (\S+) \S+ cfg#\d+")  # as in "| name intra-node cfg#1"
# Only NIXL's writes are "(multi)". Any connection logs the plain table, even an agent's to itself.
TABLE_TITLE = re.compile(r"remote memory write by ucp_put\S*\(multi\) from (\w+).* to (\w+)")
LARGEST_SIZES = re.compile(r"\.\.inf *\|[^|]*\|([^|]*)\|")
LANE = re.compile(r"(\w+)/")  # as in "cma/memory" or "50% on rc_mlx5/mlx5_0:1"

Direction = tuple[str, str]  # the source's and the target's memory: "host" or "cuda"


class UcxLog:
    """A reader of UCX's log, which picks out the transports that it chose for each agent."""

    def __init__(self) -> None:
        self._file = os.memfd_create("ucx-log")
        self._offset = 0
        self._lock = threading.Lock()  # each agent reads on a thread of its own
        self._libc = ctypes.CDLL(None)
        self._table_owner = ""
        self._table: Direction | None = None
        self._unread: defaultdict[str, dict[Direction, str]] = defaultdict(dict)
        self._seen: defaultdict[tuple[str, Direction], set[str]] = defaultdict(set)

    @property
    def environment(self) -> dict[str, str]:
        """Variables for UCX's start only. A child process must not inherit them."""
        if any(name in os.environ for name in USERS_OWN_LOGGING):
            return {}
        return {"UCX_PROTO_INFO": "y", "UCX_LOG_FILE": f"/proc/self/fd/{self._file}"}

    def transport(self, agent: str, direction: Direction) -> str:
        """The transport to a new peer. Call this straight after posting the first write to it."""
        if chosen := self.read(agent).get(direction):
            return chosen
        # UCX logs each choice once, so without a new table the peer is like an earlier one.
        return " or ".join(sorted(self._seen[agent, direction])) or UNKNOWN

    def read(self, agent: str) -> dict[Direction, str]:
        """The agent's choices since its last call. Anything else goes on to our own log."""
        with self._lock:
            for line in self._new_lines():
                self._parse(line)
            return self._unread.pop(agent, {})

    def _new_lines(self) -> list[str]:
        self._libc.fflush(None)  # UCX leaves its last lines in a C stream's buffer
        data = os.pread(self._file, os.fstat(self._file).st_size - self._offset, self._offset)
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        if data:
            self._free_lines_read()
        return data.decode(errors="replace").splitlines()

    def _free_lines_read(self) -> None:
        """Give their memory back. The file keeps its length, as UCX writes on at its end."""
        start, length = ctypes.c_long(0), ctypes.c_long(self._offset)
        self._libc.fallocate(self._file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, length)

    def _parse(self, line: str) -> None:
        if owner := TABLE_OWNER.search(line):
            self._table_owner, self._table = owner[1], None
        elif title := TABLE_TITLE.search(line):
            self._table = (title[1], title[2])
        elif self._table and (entry := LARGEST_SIZES.search(line)):
            chosen = "+".join(sorted(set(LANE.findall(entry[1])))) or UNKNOWN
            self._unread[self._table_owner][self._table] = chosen
            self._seen[self._table_owner, self._table].add(chosen)
        elif " UCX " in line:
            logger.warning("UCX %s", line.partition(" UCX ")[2].strip())


ucx_log = cache(UcxLog)  # UCX has one log for the whole process
