"""`triptych convert` turns documents into Markdown."""

from pathlib import Path
from typing import Annotated

import typer

from triptych.errors import StartupError
from triptych_cli.commands import batch
from triptych_cli.commands import question as options
from triptych_cli.connection import Connection
from triptych_cli.extras import require

RESULTS = ".triptych-convert.jsonl"  # in the output folder: each page's answer, as `batch` keeps it


def convert(
    connection: Connection,
    source: Annotated[
        Path, typer.Argument(exists=True, help="A PDF, a scan, or a folder of them.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the Markdown files.")
    ],
    pages: options.Pages = "",
    prompt: Annotated[
        str | None, typer.Option(help="In place of the one that the model was trained on.")
    ] = None,
    model: options.Model = None,
    max_tokens: options.MaxTokens = None,
    upright: batch.Upright = False,
    follow_links: batch.FollowLinks = False,
    retry_failed: batch.RetryFailed = False,
    max_concurrency: batch.MaxConcurrency = 64,
    wait_seconds: batch.WaitSeconds = 300,
) -> None:
    """Write a Markdown file for each document. Run it again to carry on."""
    from triptych_cli.batch.job import BatchJob
    from triptych_cli.batch.running import run_job
    from triptych_cli.convert.documents import MarkdownFiles
    from triptych_cli.convert.markup import READERS
    from triptych_cli.convert.source import PageSource, page_question

    results = output / RESULTS
    batch.check_paths(source, results)
    batch.check_pages(pages)
    with connection.open() as client:
        recipe = client.status().page_recipe
    if recipe.format not in READERS:
        raise StartupError("the gateway is of another release than this command; upgrade the older")
    if recipe.format == "doctags":
        require("docling")
    recipe.prompt = recipe.prompt if prompt is None else prompt
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise typer.BadParameter(f"{output}: {error.strerror}", param_hint="--output") from None
    folder = PageSource(
        source, page_question(recipe, model, max_tokens), pages, follow_links, upright
    )
    files = MarkdownFiles(folder, output, READERS[recipe.format])
    pacing = retry_failed, max_concurrency, wait_seconds
    raise typer.Exit(run_job(BatchJob(connection, source, folder, results, *pacing, files), output))
