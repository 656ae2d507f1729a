"""An SGLang plugin with a thread that raises once the file FAIL_A_THREAD_ON exists."""

import os
import threading
import time
from pathlib import Path


def register():
    if path := os.environ.get("FAIL_A_THREAD_ON"):
        threading.Thread(target=_fail_on, args=[Path(path)], daemon=True).start()


def _fail_on(path):
    while not path.exists():
        time.sleep(0.5)
    raise RuntimeError("this thread has failed")
