"""The public import path of `UpSettings`, and of the `Supervisor` that a stack is."""

from triptych_cli.launch.supervisor import Supervisor, UpSettings

__all__ = ["Supervisor", "UpSettings"]
