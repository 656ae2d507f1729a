"""Gives each server its turn at the rows. A row that fails does not stop the others."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmarks.gpu.floors import Floors
from benchmarks.gpu.prompts import Prompts
from benchmarks.gpu.servers import Launch, Server, ServerError, running
from benchmarks.gpu.table import Results, Row, describe
from benchmarks.gpu.workloads import Figure, Workloads
from triptych.errors import TriptychError
from triptych.protocol.names import stage_name

FAILURES = (ServerError, TriptychError, aiohttp.ClientError, TimeoutError)


@dataclass
class Contest:
    """The servers' turns at the same rows, and what came of them."""

    rows: list[Row]
    prompts: Prompts
    floors: Floors
    scale: float
    log_folder: Path
    results: Results = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_failed: bool = False

    async def take_turn(self, launch: Launch) -> None:
        rows = [row for row in self.rows if _suits(row, launch)]
        figures = self.results[launch.name] = dict.fromkeys(row.name for row in rows)
        report(f"Starting {launch.name}")
        try:
            async with running(launch, self.log_folder / f"{launch.name}.log") as server:
                if launch.is_triptych:
                    await self._inspect(launch, server)
                for row in rows:
                    figures[row.name] = await self._measure(launch, server, row)
        except FAILURES as error:
            self._note_failure(launch, str(error) or repr(error))

    async def _measure(self, launch: Launch, server: Server, row: Row) -> Figure | None:
        workloads = Workloads(server, self.prompts, self.floors, self.scale)
        try:
            figure = await row.measure(workloads)
        except FAILURES as error:
            self._note_failure(launch, f"{row.title}: {str(error) or repr(error)}")
            return None
        report(f"  {row.title}: {describe(figure)}")
        return figure

    async def _inspect(self, launch: Launch, server: Server) -> None:
        """Figures from a path that fell back would pass for the tuned path's."""
        for worker in (await server.status()).workers:
            for path in worker.info.fast_paths:
                if not path.in_use:
                    stage = stage_name(worker.role)
                    self._note_failure(launch, f"{stage} lacks the {path.name}: {path.problem}")
        for link in await server.links():
            pair = f"{stage_name(link.source.role)} to {stage_name(link.target.role)}"
            speed = f"{link.transport}, {link.bytes_per_second / 1e9:.1f} GB/s"
            self.notes.append(f"`{launch.name}`, {pair}: {link.problem or speed}")

    def _note_failure(self, launch: Launch, problem: str) -> None:
        self.has_failed |= launch.is_triptych
        self.notes.append(f"`{launch.name}` FAILED. {problem}")
        report(f"  FAILED. {problem}")


def _suits(row: Row, launch: Launch) -> bool:
    return (launch.batches or not row.needs_batching) and (
        launch.is_triptych or not row.needs_triptych
    )


def report(progress: str) -> None:
    """At once, so that a run that is cut short still leaves its figures."""
    print(progress, file=sys.stderr, flush=True)
