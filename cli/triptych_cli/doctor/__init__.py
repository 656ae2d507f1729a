"""`triptych doctor` checks this host and a running stack."""

from collections.abc import Iterable
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from triptych_cli.connection import Connection
from triptych_cli.doctor.finding import Finding, Verdict
from triptych_cli.doctor.host import check_host
from triptych_cli.doctor.model import check_model
from triptych_cli.doctor.stack import check_stack

STYLES = {Verdict.OK: "green", Verdict.WARN: "yellow", Verdict.FAIL: "bold red"}


def doctor(
    connection: Connection,
    model: Annotated[
        str | None, typer.Option(help="Also check that this hub name or folder can be opened.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The revision of --model.")] = None,
) -> None:
    """Say what is wrong with this host and with a running stack. Exits with 1 on a failure."""
    if revision and not model:
        raise typer.BadParameter("it needs --model", param_hint="--revision")
    verdicts = _report("This host", check_host())
    if model:
        verdicts |= _report("The model", [check_model(model, revision)])
    verdicts |= _report("The stack", check_stack(connection))
    raise typer.Exit(int(Verdict.FAIL in verdicts))


def _report(title: str, findings: Iterable[Finding]) -> set[Verdict]:
    console = Console(highlight=False, soft_wrap=True)
    console.print(title, style="bold")
    verdicts = set()
    for verdict, text in findings:
        console.print(Text.assemble((f"  {verdict.name.lower():5}", STYLES[verdict]), text))
        verdicts.add(verdict)
    return verdicts
