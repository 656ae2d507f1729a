"""Turns away a request that seems to kill workers, because its client will send it again."""

import asyncio
import hashlib

from triptych import v1 as pb
from triptych.errors import Abandoned

BAN_SECONDS = 60


class Bans:
    """The prompts that were lately given up, each with the reason."""

    def __init__(self) -> None:
        self._reasons: dict[bytes, str] = {}

    def add(self, prompt: pb.Prompt, reason: str) -> None:
        key = _identify(prompt)
        self._reasons[key] = reason
        asyncio.get_running_loop().call_later(BAN_SECONDS, self._reasons.pop, key, None)

    def check(self, prompt: pb.Prompt) -> None:
        if not self._reasons:  # as nearly always, which saves hashing the prompt
            return
        if reason := self._reasons.get(_identify(prompt)):
            raise Abandoned(f"the same request was given up under {BAN_SECONDS} s ago: {reason}")


def _identify(prompt: pb.Prompt) -> bytes:
    return hashlib.sha256(prompt.SerializeToString()).digest()  # with the images' keys
