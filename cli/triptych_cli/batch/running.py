"""Runs a job from the command line, and says how it ended."""

import asyncio
from contextlib import closing
from pathlib import Path

from triptych_cli.batch.items import BatchStopped
from triptych_cli.batch.job import BatchJob
from triptych_cli.batch.progress import BatchProgress

EXIT_STOPPED = 1
EXIT_SOME_FAILED = 3  # 2 is a mistake in the flags
EXIT_INTERRUPTED = 130


def run_job(job: BatchJob, results: Path) -> int:
    """Returns the exit status."""
    progress = BatchProgress()
    try:
        with closing(progress):
            asyncio.run(job.run(progress))
    except BatchStopped as error:
        progress.tell(f"error: {error}")
        status = EXIT_STOPPED
    except KeyboardInterrupt:
        status = EXIT_INTERRUPTED
    else:
        for fault in job.report.faults:
            progress.tell(fault)
        progress.tell(f"{progress.summary()} {job.report.summary()}The results are in {results}.")
        return EXIT_SOME_FAILED if progress.failed or job.report.faults else 0
    if progress.total:
        progress.tell(f"{progress.summary()} Run the same command to carry on.")
    return status
