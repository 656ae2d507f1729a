"""Decides which of an earlier run's results still hold."""

import asyncio
from dataclasses import dataclass

from triptych_cli.batch.items import PAGE_MARK, BatchItem, BatchSource, BatchStopped
from triptych_cli.batch.output import OutputFile
from triptych_cli.batch.plan import DONE, FAILED_BEFORE, BatchPlan
from triptych_cli.batch.progress import BatchProgress
from triptych_cli.batch.reports import RunReport
from triptych_cli.batch.results import OTHER_MODEL, ResultLine, ResultSigner, fingerprint_change


@dataclass(frozen=True)
class Resumer:
    """The step that marks a plan's items as done, and clears the output of all that is stale."""

    source: BatchSource
    plan: BatchPlan
    output: OutputFile
    signer: ResultSigner
    progress: BatchProgress
    report: RunReport
    retry_failed: bool

    async def resume(self) -> None:
        for number, result in enumerate(self.output.earlier_results(), 1):
            await asyncio.sleep(0)  # Ctrl-C takes effect only here
            self.progress.show_step(f"Checked {number:,} earlier results")
            if not result.outcome.error:
                self._check_same_job(result)
            if await self._holds(result):
                self.output.keep()
        self.output.tidy()

    def _check_same_job(self, result: ResultLine) -> None:
        """A slip of the keyboard must neither mix two jobs' answers nor throw one's away."""
        before, now = result.system_fingerprint, self.signer.system_fingerprint
        if result.model_hash != self.signer.model_hash:
            other = OTHER_MODEL
        elif before and before != now:
            other = fingerprint_change(before, now)
        elif result.options_hash != self.signer.options_hash:
            other = "another prompt, schema or options"
        else:
            return
        raise BatchStopped(
            f"{self.output.name} holds answers from {other}. Choose another --output, or delete it"
        )

    async def _holds(self, result: ResultLine) -> bool:
        found = self.plan.find(result.custom_id) if result.custom_id else None
        if not found or not result.custom_id:
            return await self._holds_without_item(result)
        item, state = found
        if state == DONE:  # a second line for it, as when two outputs were joined
            return False
        if result.outcome.error:
            is_final = not (result.outcome.is_transient or self.retry_failed or item.problem)
            holds = is_final and await self._is_current(result, item) is True
            if not holds:
                self.plan.mark(result.custom_id, FAILED_BEFORE)
        else:
            holds = await self._is_current(result, item) is not False
        if holds:
            self.plan.mark(result.custom_id, DONE)
            self.report.add(item, result.outcome, is_new=False)
            self.progress.count_earlier(item, result.outcome)
        return holds

    async def _holds_without_item(self, result: ResultLine) -> bool:
        """An answer outlasts its file or line, unless it is for a page of a file that changed."""
        if result.outcome.error or not result.custom_id:
            return False
        item = self.plan.find_in_file(result.custom_id.rpartition(PAGE_MARK)[0] or result.custom_id)
        if item and await self._is_current(result, item) is False:
            return False
        self.progress.unmatched += 1
        return True

    async def _is_current(self, result: ResultLine, item: BatchItem) -> bool | None:
        """None if the file cannot be read just now, which is no reason to lose its answer."""
        try:
            return self.signer.still_holds(result, await self.source.digest(item))
        except OSError as error:
            if not result.outcome.error:
                self.progress.tell(f"{item.label}: {error.strerror}, so its answer is not checked")
            return None
