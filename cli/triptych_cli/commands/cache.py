"""`triptych cache` manages the workers' caches."""

import typer

from triptych_cli.connection import Connection
from triptych_cli.flags import PlainHelpCommand, with_flags

cache = typer.Typer(help="Manage the workers' caches.", no_args_is_help=True)


@cache.command(cls=PlainHelpCommand)
@with_flags(Connection)
def clear(connection: Connection) -> None:
    """Empty every worker's caches."""
    with connection.open() as client:
        print(f"Cleared the caches of {client.clear_caches()} workers")
