"""Sends work to the worker that has probably done it before. A wrong guess only costs time."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from cachetools import LRUCache

from triptych import v1 as pb
from triptych.media.loader import LoadedImage
from triptych.protocol.prompts import block_keys
from triptych_gateway.fleet.replica import Replica

STRIDE_TOKENS = 16
REMEMBERED = 50_000  # keys for each stage

# By encoder, and then by image: the tiles that it takes, or none for the whole image.
Shares = dict[Replica, dict[int, list[int]]]


class Affinity:
    """Each method chooses among replicas that are fit for the work, the least busy first."""

    def __init__(self) -> None:
        self._addresses: defaultdict[int, LRUCache[bytes | str, str]] = defaultdict(
            lambda: LRUCache(REMEMBERED)
        )

    def for_prompt(self, replicas: list[Replica], prompt: pb.Prompt) -> Replica:
        """A shared opening is not enough, or one system prompt would draw every request."""
        if len(replicas) > 1:
            known, keys = self._addresses[replicas[0].stage], _keys(prompt, [])
            by_address = {replica.address: replica for replica in replicas}
            for key in reversed(keys[(len(keys) - 1) // 3 :]):
                if replica := by_address.get(known.get(key, "")):
                    return replica
        return replicas[0]

    def remember(self, replica: Replica, prompt: pb.Prompt, answer: Sequence[int] = ()) -> None:
        known = self._addresses[replica.stage]
        for key in _keys(prompt, answer):
            known[key] = replica.address

    def for_images(self, encoders: list[Replica], images: dict[int, LoadedImage]) -> Shares:
        shares: Shares = defaultdict(dict)
        ring = sorted(encoders, key=lambda each: each.address)
        rows: Counter[Replica] = Counter()  # of this request
        for index, image in images.items():
            if image.separate_tiles > 1 and len(ring) > 1:
                # By size and place, so that a changed picture's unchanged tiles meet their cache.
                first = hashlib.sha256(repr(image.size).encode()).digest()[0]
                for tile in range(image.separate_tiles):
                    shares[ring[(first + tile) % len(ring)]].setdefault(index, []).append(tile)
            else:
                encoder = self._for_image(encoders, image, rows)
                rows[encoder] += image.expansion.rows
                shares[encoder][index] = []
        return shares

    def _for_image(
        self, encoders: list[Replica], image: LoadedImage, rows: Counter[Replica]
    ) -> Replica:
        known = self._addresses[pb.STAGE_ENCODER]
        holders = [each for each in encoders if each.address == known.get(image.key)]
        encoder = holders[0] if holders else min(encoders, key=rows.__getitem__)
        known[image.key] = encoder.address
        return encoder


def _keys(prompt: pb.Prompt, answer: Sequence[int]) -> list[bytes]:
    token_ids = [*prompt.token_ids, *answer]
    return [key[:8] for key in block_keys(prompt, STRIDE_TOKENS).of(token_ids, len(token_ids))]
