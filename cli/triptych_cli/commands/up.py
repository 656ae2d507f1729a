"""`triptych up` runs a whole stack on this machine."""

import time
from contextlib import suppress

from triptych.client import DEFAULT_ADDRESS
from triptych_cli.launch.stack import console, running_stack
from triptych_cli.launch.supervisor import UpSettings


def up(settings: UpSettings) -> None:
    """Start the gateway and its workers on this machine, until Ctrl-C."""
    with suppress(KeyboardInterrupt), running_stack(settings) as stack:
        address = stack.gateway.address
        flag = "" if address == DEFAULT_ADDRESS else f" --gateway {address}"
        console.print(f"  Web page    {stack.url}")
        console.print(f"  OpenAI API  {stack.url}/v1\n  gRPC        {address}")
        console.print(f'Try: triptych ask{flag} --image photo.jpg "What is this?"')
        while True:
            for child in stack.children:
                if news := child.keep_alive():
                    console.print(news)
            time.sleep(0.25)
