"""Start a stack, ask about a photograph, show where the time went, and stop."""

import sys
from contextlib import suppress
from pathlib import Path

from triptych import Client, TriptychError
from triptych.errors import StartupError
from triptych_cli.printing import print_answer, print_timings
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

# Eileen Collins, by NASA. Public domain.
PHOTOGRAPH = Path(__file__).with_name("astronaut.jpg")
QUESTION = "Describe this photograph briefly."


def main() -> None:
    settings = UpSettings(http_port=0, grpc_port=0)
    with running_stack(settings) as stack, Client(stack.gateway.address) as client:
        print(f"\n[{PHOTOGRAPH.name}] {QUESTION}\n")
        answer = client.stream(
            QUESTION, images=[PHOTOGRAPH], detail="low", temperature=0, max_tokens=200
        )
        print_timings(print_answer(answer))


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):
            main()
    except (StartupError, TriptychError) as error:
        sys.exit(f"error: {error}")
