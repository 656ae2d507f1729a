"""What the processes of one gateway share, so that its limits and metrics still add up."""

import asyncio
import json
import mmap
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triptych.errors import Unavailable
from triptych.rpc.admission import Tally

CELL_BYTES = 8
REPORT_SECONDS = 5


@dataclass(frozen=True)
class Siblings:
    """One process's place among those of `--gateway-workers`, which meet in a private folder."""

    folder: Path
    index: int  # 0 for the first, which starts the others
    count: int

    def tally(self, name: str, is_one_cell: bool = False) -> Tally:
        """A total over all the processes, in shared memory.

        With one cell, two additions at the same instant may count as one.
        """
        with (self.folder / name).open("a+b") as file:
            file.truncate(self.count * CELL_BYTES)
            cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        return Tally(cells, 0 if is_one_cell else self.index)

    @asynccontextmanager
    async def reporting(self, report: Callable[[], Any]) -> AsyncIterator[None]:
        """Gives what `report` returns, as JSON, to each sibling that asks."""

        def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(json.dumps(report()).encode())
            writer.close()

        with closing(await asyncio.start_unix_server(answer, self._socket(self.index))):
            yield

    async def reports(self) -> list[Any]:
        """The report of each other process that is running."""
        others = [index for index in range(self.count) if index != self.index]
        try:
            async with asyncio.timeout(REPORT_SECONDS):
                documents = await asyncio.gather(*map(self._ask, others))
        except TimeoutError:  # totals that left it out would look like a restart
            raise Unavailable("one of the gateway's processes does not answer") from None
        return [json.loads(document) for document in documents if document]

    async def _ask(self, index: int) -> bytes:
        try:
            reader, writer = await asyncio.open_unix_connection(self._socket(index))
        except (FileNotFoundError, ConnectionRefusedError):  # it is starting, or has stopped
            return b""
        with closing(writer):
            return await reader.read()

    def _socket(self, index: int) -> str:
        return str(self.folder / f"{index}.socket")
