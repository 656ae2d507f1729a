"""`triptych batch` answers a folder of files, or an OpenAI batch file."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from triptych.errors import InvalidRequest
from triptych.media.pages import select_pages
from triptych_cli.batch.items import EMBEDDINGS
from triptych_cli.batch.question import MOST_PAGES, FileQuestion, kind_by_name
from triptych_cli.commands import question as options
from triptych_cli.connection import Connection

REVIEW_BELOW = 0.35  # see docs/guides/spreadsheets.md

Upright = Annotated[
    bool, typer.Option("--upright", help="Turn pages that lie on their side or upside down.")
]
FollowLinks = Annotated[
    bool, typer.Option("--follow-links", help="Also send what links lead to outside SOURCE.")
]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Also send again what the gateway has refused.")
]
MaxConcurrency = Annotated[int, typer.Option(min=1, help="The requests to keep in flight.")]
WaitSeconds = Annotated[
    float, typer.Option(min=0, help="How long to wait for a stack that is restarting.")
]


def batch(
    connection: Connection,
    source: Annotated[
        Path,
        typer.Argument(
            exists=True, help="A folder, one of its files, or an OpenAI batch file (JSONL)."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="The results, to make or carry on: .xlsx, .csv, or else JSONL."
        ),
    ],
    prompt: Annotated[str | None, typer.Option(help="What to ask about each file.")] = None,
    schema: Annotated[
        Path | None, typer.Option(help="A file with the JSON schema that answers must fit.")
    ] = None,
    embed: Annotated[
        bool, typer.Option("--embed", help="Give each file's vector, by an embedding model.")
    ] = False,
    per_page: Annotated[
        bool, typer.Option("--per-page", help="Ask about each page of a document by itself.")
    ] = False,
    pages: options.Pages = "",
    text_layer: options.TextLayer = False,
    upright: Upright = False,
    review_below: Annotated[
        float, typer.Option(min=0, max=1, help="A spreadsheet marks values of a lower confidence.")
    ] = REVIEW_BELOW,
    detail: options.DetailOption = "auto",
    model: options.Model = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: Annotated[float | None, typer.Option(help="0, the default, is greedy.")] = None,
    seed: options.Seed = None,
    mm_processor_kwargs: options.ProcessorKwargs = "",
    skip_special_tokens: options.SkipSpecialTokens = True,
    follow_links: FollowLinks = False,
    retry_failed: RetryFailed = False,
    max_concurrency: MaxConcurrency = 64,
    wait_seconds: WaitSeconds = 300,
) -> None:
    """Answer every file of a folder, or every line of a batch file. Run it again to carry on."""
    from triptych_cli.batch.job import BatchJob
    from triptych_cli.batch.reports import RunReport
    from triptych_cli.batch.running import run_job
    from triptych_cli.batch.sources.folder import FolderSource
    from triptych_cli.spreadsheet.fields import FieldLayout
    from triptych_cli.spreadsheet.formats import WRITERS
    from triptych_cli.spreadsheet.report import Spreadsheet, results_path

    check_paths(source, output)
    folder, report, results = None, RunReport(), output
    is_spreadsheet = output.suffix.lower() in WRITERS
    if is_spreadsheet and not schema:
        raise typer.BadParameter("a spreadsheet needs a folder and --schema", param_hint="--output")
    if embed and (schema or max_tokens or temperature or seed is not None):
        raise typer.BadParameter(
            "it writes no answer, so it takes no schema or sampling", param_hint="--embed"
        )
    if source.is_dir() or kind_by_name(source.name):
        question = FileQuestion(
            prompt=prompt,
            system=system,
            schema=_read_schema(schema) if schema else None,
            detail=detail,
            max_tokens=max_tokens,
            temperature=temperature or 0.0,
            seed=seed,
            mm_processor_kwargs=options.read_processor_kwargs(mm_processor_kwargs) or None,
            skip_special_tokens=skip_special_tokens,
            file_fields={"text_layer": True} if text_layer else None,
            model=model,
            more={"field_confidence": True} if is_spreadsheet else None,
            route=EMBEDDINGS if embed else None,
        )
        if pages:
            check_pages(pages)
        left_out = [output, schema] if schema else [output]
        folder = FolderSource(source, question, pages, per_page, left_out, follow_links, upright)
        if is_spreadsheet and question.schema:
            layout, results = FieldLayout(json.loads(question.schema)), results_path(output)
            report = Spreadsheet(output, folder, layout, review_below)
    else:
        _refuse_for_batch_file(
            prompt=prompt,
            schema=schema,
            embed=embed or None,
            per_page=per_page or None,
            pages=pages or None,
            text_layer=text_layer or None,
            upright=upright or None,
            follow_links=follow_links or None,
            detail=None if detail == "auto" else detail,
            model=model,
            system=system,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            mm_processor_kwargs=mm_processor_kwargs or None,
            no_skip_special_tokens=not skip_special_tokens or None,
        )
    pacing = retry_failed, max_concurrency, wait_seconds
    raise typer.Exit(
        run_job(BatchJob(connection, source, folder, results, *pacing, report), output)
    )


def check_paths(source: Path, output: Path) -> None:
    if not (source.is_dir() or source.is_file()):
        raise typer.BadParameter("it must be a folder or a regular file", param_hint="SOURCE")
    if output.exists() and output.samefile(source):
        raise typer.BadParameter("it is the input", param_hint="--output")


def _refuse_for_batch_file(**flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise typer.BadParameter(
                "it is for a folder; each line of a batch file has its options in its `body`",
                param_hint="--" + name.replace("_", "-"),
            )


def _read_schema(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        schema = json.loads(text)
    except OSError as error:
        raise typer.BadParameter(f"{path}: {error.strerror}", param_hint="--schema") from None
    except UnicodeError:
        reason = "it is not UTF-8 text; save the file as UTF-8"
        raise typer.BadParameter(reason, param_hint="--schema") from None
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"it is not JSON: {error}", param_hint="--schema") from None
    if not isinstance(schema, dict):
        raise typer.BadParameter("it must be a JSON object", param_hint="--schema")
    return text


def check_pages(choice: str) -> None:
    try:
        select_pages(choice, MOST_PAGES, sys.maxsize)
    except InvalidRequest as error:
        raise typer.BadParameter(str(error), param_hint="--pages") from None
