"""The process behind `triptych.LLM`: `triptych up` for as long as its owner lives.

It reads its settings as JSON, and writes one line: where it listens, or why it cannot.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress

from pydantic import ValidationError

from triptych.errors import StartupError
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import keep_alive, running_stack

POLL_SECONDS = 0.25


def main(owner: int) -> None:
    # The kernel's own signal would come as soon as the thread that started us had ended.
    threading.Thread(target=_stop_after, args=[owner], daemon=True).start()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # for the services, which inherit it
    try:
        with (
            suppress(KeyboardInterrupt),
            running_stack(UpSettings(**json.load(sys.stdin))) as stack,
        ):
            reply = {"url": stack.url, "address": stack.local_address, "api_key": stack.api_key}
            print(json.dumps(reply), file=replies, flush=True)
            keep_alive(stack)
    except ValidationError as error:
        first = error.errors()[0]
        reason = "up has no such flag" if first["type"] == "extra_forbidden" else first["msg"]
        print(json.dumps({"error": f"{first['loc'][0]}: {reason}"}), file=replies, flush=True)
    except StartupError as error:
        print(json.dumps({"error": str(error)}), file=replies, flush=True)


def _stop_after(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(int(sys.argv[1]))
