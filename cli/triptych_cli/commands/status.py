"""`triptych status` shows every worker."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from triptych.protocol.status import status_document
from triptych_cli.connection import Connection

COLUMNS = {
    "role": "role",
    "address": "address",
    "pid": "pid",
    "device": "device",
    "active": "active_requests",
    "waiting": "waiting_requests",
    "backlog, s": "backlog_seconds",
    "leases": "leases",
    "tiles": "tiles_encoded",
}
WIDTH = 1000


def status(
    connection: Connection,
    as_json: Annotated[bool, typer.Option("--json", help="Print the body of /status.")] = False,
) -> None:
    """Show every worker. Exits with 1 unless a request can be served."""
    with connection.open() as client:
        document = status_document(client.status())
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        _print_table(document)
    raise typer.Exit(0 if document["ready"] else 1)


def _print_table(document: dict[str, Any]) -> None:
    table = Table(*COLUMNS, "state", box=None, pad_edge=False)
    for worker in document["workers"]:
        cells = ["-" if worker[key] is None else str(worker[key]) for key in COLUMNS.values()]
        table.add_row(*cells, worker["problem"] or "healthy")
    # Fitted to 80 columns, as it is in a pipe too, the table would lose its addresses' ports.
    console = Console(highlight=False, markup=False, width=WIDTH)
    console.print(f"{document['model']}: {document['problem'] or 'ready'}")
    console.print(table)
