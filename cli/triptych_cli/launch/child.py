"""One service's process, and its restarts."""

import subprocess
import time

SUPERVISOR_PID = "TRIPTYCH_SUPERVISOR_PID"  # a service that is given this ends with that process
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30
SETTLED_SECONDS = 60  # a process that has lived this long starts the back-off afresh


class Child:
    """One service's process, which is restarted with a growing pause whenever it ends."""

    def __init__(
        self, role: str, address: str, command: list[str], environment: dict[str, str]
    ) -> None:
        self.role = role
        self.address = address
        self._command = command
        self._environment = environment
        self._pause = FIRST_PAUSE_SECONDS
        self._started = 0.0
        self._restart_at: float | None = None
        self.process = self._start()

    @property
    def ending(self) -> str:
        """How the process ended; empty while it runs."""
        if (status := self.process.poll()) is None:
            return ""
        return f"ended with signal {-status}" if status < 0 else f"ended with status {status}"

    def keep_alive(self) -> str:
        """Restart the process when that is due; call this often.

        Returns a line to print, once for each death, and otherwise "".
        """
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.process = self._start()
                self._restart_at = None
        elif self.ending:
            if self.process.returncode == 0 or now - self._started > SETTLED_SECONDS:
                self._pause = FIRST_PAUSE_SECONDS
            pause = self._pause
            self._pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            self._restart_at = now + pause
            return f"{self.role} {self.address} {self.ending}; restarting in {pause:g} s"
        return ""

    def _start(self) -> subprocess.Popen[bytes]:
        self._started = time.monotonic()
        return subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C comes to the supervisor alone, which stops them in order
        )
