"""A whole run: list the input, keep the earlier results that hold, and send the rest."""

import asyncio
import resource
from collections.abc import Collection, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from triptych_cli.batch.endpoint import connect
from triptych_cli.batch.items import INVALID, UNREADABLE, BatchItem, BatchSource, BatchStopped
from triptych_cli.batch.output import OutputFile
from triptych_cli.batch.plan import BatchPlan, temporary_plan
from triptych_cli.batch.progress import BatchProgress
from triptych_cli.batch.question import FileQuestion
from triptych_cli.batch.reports import RunReport
from triptych_cli.batch.results import Outcome, ResultSigner
from triptych_cli.batch.resume import Resumer
from triptych_cli.batch.sender import Sender
from triptych_cli.batch.sources.folder import FolderSource
from triptych_cli.batch.sources.lines import LinesSource
from triptych_cli.batch.upload import FileChanged, Upload
from triptych_cli.connection import Connection

MOST_FAULTS_IN_A_ROW = 20  # after so many, the stack is the likelier cause than the files
DESCRIPTORS_PER_REQUEST = 3  # its connection, its file, and a page that is cut from that
SPARE_DESCRIPTORS = 128
USUAL_FILE_ROWS = 2048  # about a page


@dataclass(frozen=True)
class BatchJob:
    """What the command line asked for."""

    connection: Connection
    source_path: Path
    folder: FolderSource | None  # None if the source is a batch file
    output_path: Path
    retry_failed: bool
    max_concurrency: int
    wait_seconds: float
    report: RunReport = field(default_factory=RunReport)

    async def run(self, progress: BatchProgress) -> None:
        async with connect(self.connection) as endpoint:
            most = _fit_descriptors(self.max_concurrency)
            sender = Sender(endpoint, progress, self.wait_seconds)
            await sender.wait_until_ready()
            if self.report.follows_up:  # or the stack would forget a file between its questions
                most = min(most, max(2, sender.embedding_rows // USUAL_FILE_ROWS))
            # Each line of a batch file has its own model, whose adapter is in its digest.
            fingerprint = sender.system_fingerprint
            if self.folder:
                question = self.folder.question
                if question.model:
                    _check_is_served(question.model, sender.adapters)
                await endpoint.check_request(question.trial_body(), question.route)
                fingerprint = sender.fingerprint_of(question.model)
            source = self.folder or LinesSource(self.source_path, sender.adapters)
            signer = ResultSigner(sender.model, fingerprint, source.options, source.max_tokens)
            with ExitStack() as held:
                plan = held.enter_context(temporary_plan())
                await self._fill(plan, source, progress)
                output = held.enter_context(closing(OutputFile(self.output_path)))
                self.report.begin(plan)
                parts = signer, progress, self.report
                await Resumer(source, plan, output, *parts, self.retry_failed).resume()
                progress.total = plan.total
                dispatcher = Dispatcher(source, sender, output, *parts, most)
                await dispatcher.run(plan.pending())
                await self.report.finish()

    async def _fill(self, plan: BatchPlan, source: BatchSource, progress: BatchProgress) -> None:
        first_problem, has_good_item = "", False
        async for item in source.items():
            await asyncio.sleep(0)  # Ctrl-C takes effect only here
            plan.add(item)
            progress.show_step(f"Found {plan.total:,} requests")
            first_problem = first_problem or f"{item.label}: {item.problem}"
            has_good_item = has_good_item or not item.problem
        for note in self.folder.skipped if self.folder else []:
            progress.tell(note)
        if not plan.total:
            raise BatchStopped(f"{self.source_path} holds nothing to send")
        if not (has_good_item or self.folder):
            raise BatchStopped(f"no line of {self.source_path} can be sent; {first_problem}")


class Dispatcher:
    """The loop that starts a task for each item when there is room, and records how it ends."""

    def __init__(
        self,
        source: BatchSource,
        sender: Sender,
        output: OutputFile,
        signer: ResultSigner,
        progress: BatchProgress,
        report: RunReport,
        most_tasks: int,
    ) -> None:
        self._source = source
        self._sender = sender
        self._signer = signer
        self._output = output
        self._progress = progress
        self._report = report
        self._tasks = asyncio.Semaphore(most_tasks)  # one that waits to retry keeps its place
        self._faults_in_a_row = 0

    async def run(self, items: Iterable[BatchItem]) -> None:
        try:
            async with asyncio.TaskGroup() as background:
                watching = background.create_task(self._sender.watch())
                async with asyncio.TaskGroup() as requests:
                    for item in items:
                        await self._tasks.acquire()
                        requests.create_task(self._settle(item))
                watching.cancel()
        except* BatchStopped as group:
            first: BaseException = group
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None

    async def _settle(self, item: BatchItem) -> None:
        digest, outcome = await self._attempt(item)
        if outcome.is_cut and self._source.tries_twice:
            self._progress.retries += 1
            again = await self._attempt(replace(item, is_second_try=True))
            digest, outcome = (digest, outcome) if again[1].is_cut else again
        self._report.add(item, outcome, is_new=True)
        self._output.append(self._signer.sign(item.custom_id, digest, outcome))
        self._progress.count(item, outcome)
        if self._faults_in_a_row >= MOST_FAULTS_IN_A_ROW:
            raise BatchStopped(f"the stack failed {MOST_FAULTS_IN_A_ROW} requests in a row")
        self._tasks.release()

    async def _attempt(self, item: BatchItem) -> tuple[str, Outcome]:
        """The digest of what was sent, and the outcome."""
        if item.problem:
            return item.label, Outcome.failure(INVALID, f"{item.label}: {item.problem}")
        try:
            async with self._source.upload(item) as upload:
                outcome = await self._sender.send(item, upload)
                if not outcome.error:
                    ask = partial(self._ask, item, upload)
                    outcome = await self._report.follow_up(outcome, ask)
        except OSError as error:
            return "", Outcome.failure(UNREADABLE, f"it cannot be read: {error.strerror}")
        except FileChanged:
            return "", Outcome.failure(UNREADABLE, "it changed while it was being read")
        self._faults_in_a_row = self._faults_in_a_row + 1 if outcome.is_stack_fault else 0
        return upload.digest, outcome

    async def _ask(self, item: BatchItem, upload: Upload, question: FileQuestion) -> Outcome:
        plain = replace(item, wants_json=bool(question.schema))
        return await self._sender.send(plain, upload.asking(question))


def _check_is_served(model: str, served: Collection[str | None]) -> None:
    if model not in served:
        names = ", ".join(map(repr, filter(None, served)))
        raise BatchStopped(f"model {model!r} is not served, only {names}")


def _fit_descriptors(concurrency: int) -> int:
    """Raise the limit on open files for so many requests, and return how many it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = DESCRIPTORS_PER_REQUEST * concurrency + SPARE_DESCRIPTORS
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(1, (allowed - SPARE_DESCRIPTORS) // DESCRIPTORS_PER_REQUEST)
