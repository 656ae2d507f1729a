"""The public import path of `running_stack`."""

from triptych_cli.launch.stack import running_stack

__all__ = ["running_stack"]
