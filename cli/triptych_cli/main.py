"""The commands. Each imports what it needs when it runs, so the bare client stays light."""

import sys
from typing import Annotated

import typer

from triptych.errors import StartupError, TriptychError
from triptych.settings import (
    CombinedSettings,
    DecodeSettings,
    EncoderSettings,
    GatewaySettings,
    PrefillSettings,
)
from triptych.version import VERSION
from triptych_cli.commands.ask import ask
from triptych_cli.commands.batch import batch
from triptych_cli.commands.cache import cache
from triptych_cli.commands.chat import chat
from triptych_cli.commands.convert import convert
from triptych_cli.commands.encode import encode
from triptych_cli.commands.health import health
from triptych_cli.commands.plan import plan
from triptych_cli.commands.status import status
from triptych_cli.commands.up import up
from triptych_cli.connection import Connection
from triptych_cli.doctor import doctor
from triptych_cli.flags import PlainHelpCommand, with_flags
from triptych_cli.launch.process import run_service
from triptych_cli.printing import with_request_id
from triptych_cli.supervisor import UpSettings

app = typer.Typer(
    help="Serves vision-language models as encoder, prefill and decode stages.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
add_command = app.command(cls=PlainHelpCommand)
add_service = app.command(cls=PlainHelpCommand, rich_help_panel="One service")
add_command(with_flags(UpSettings)(up))
for command in (ask, chat, encode, status, plan, doctor, batch, convert):
    add_command(with_flags(Connection)(command))
add_command(health)
app.add_typer(cache, name="cache")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"triptych {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """The options that come before a command."""


@add_service
@with_flags(GatewaySettings)
def gateway(settings: GatewaySettings) -> None:
    """Run the gateway: prompts, routing, and the gRPC and HTTP fronts."""
    run_service("gateway", settings)


@add_service
@with_flags(EncoderSettings)
def encoder(settings: EncoderSettings) -> None:
    """Run an encoder: the vision tower and projector."""
    run_service("encoder", settings)


@add_service
@with_flags(PrefillSettings)
def prefill(settings: PrefillSettings) -> None:
    """Run a prefill worker: reads prompts and samples the first token."""
    run_service("prefill", settings)


@add_service
@with_flags(DecodeSettings)
def decode(settings: DecodeSettings) -> None:
    """Run a decode worker: generates the rest of each answer."""
    run_service("decode", settings)


@add_service
@with_flags(CombinedSettings)
def worker(settings: CombinedSettings) -> None:
    """Run several stages in one process."""
    run_service("worker", settings)


def main() -> None:
    try:
        app(prog_name="triptych")
    except StartupError as error:
        sys.exit(f"error: {error}")
    except TriptychError as error:
        sys.exit(f"error: {with_request_id(error)}")
