"""`triptych up` runs a whole stack on this machine."""

import sys
from contextlib import suppress

from triptych.client import DEFAULT_ADDRESS
from triptych_cli.supervisor import Supervisor, UpSettings
from triptych_cli.up import console, keep_alive, running_stack

STOPPING = "Stopping. Answers under way have {seconds:g} s to finish; Ctrl-C stops them at once."


def up(settings: UpSettings) -> None:
    """Start the gateway and its workers on this machine, until Ctrl-C."""
    with suppress(KeyboardInterrupt), running_stack(settings) as stack:
        address = stack.gateway.address
        flag = "" if address == DEFAULT_ADDRESS else f" --gateway {address}"
        console.print(f"  Web page    {stack.url}")
        console.print(f"  OpenAI API  {stack.url}/v1\n  gRPC        {address}")
        if key := stack.made_up_key:
            console.print(f"  API key     {key}")
            console.print("Callers need this made-up key, as --api-key or TRIPTYCH_API_KEY.")
            flag += f" --api-key {key}"
        console.print(f"Try: {_first_command(stack, flag)}")
        with suppress(KeyboardInterrupt):
            keep_alive(stack)
        with suppress(OSError):  # the terminal has closed, or Ctrl-C has ended a pipe's reader
            print(STOPPING.format(seconds=settings.drain_seconds), file=sys.stderr)


def _first_command(stack: Supervisor, flag: str) -> str:
    if "d" not in stack.stages:
        body = '{"query": "A cat", "documents": ["A kitten", "A bus"]}'
        return f"curl {stack.url}/rerank --json '{body}'"
    question = '--image photo.jpg "What is this?"' if "e" in stack.stages else '"Hello"'
    return f"triptych ask{flag} {question}"
