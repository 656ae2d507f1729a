"""Sends work to the worker that has probably done it before. A wrong guess only costs time."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from cachetools import LRUCache

from triptych import v1 as pb
from triptych.multimodal.item import MediaItem
from triptych.protocol.prompts import block_keys
from triptych_gateway.fleet.replica import Replica

STRIDE_TOKENS = 16  # a prompt is remembered by its prefixes of this length, twice it, and so on
REMEMBERED_KEYS = 50_000  # for each stage

# By an image's index in its request: the tiles that an encoder takes, or none for the whole image.
TilesByImage = dict[int, list[int]]
EncoderShares = dict[Replica, TilesByImage]


class CacheAffinity:
    """A memory of where each prefix and image last went, which is where it may still be cached.

    Each method chooses from a shortlist of replicas that comes with the least busy first.
    """

    def __init__(self) -> None:
        self._addresses: defaultdict[int, LRUCache[bytes, str]] = defaultdict(
            lambda: LRUCache(REMEMBERED_KEYS)
        )

    def for_prompt(self, replicas: list[Replica], prompt: pb.Prompt) -> Replica:
        """The replica that last saw at least a third of this prompt, or else the least busy.

        A third, so that one system prompt cannot draw every request.
        """
        if len(replicas) == 1:
            return replicas[0]
        last_seen_at = self._addresses[replicas[0].stage]
        by_address = {replica.address: replica for replica in replicas}
        keys = _prefix_keys(prompt, [])
        long_enough = keys[(len(keys) - 1) // 3 :]
        for key in reversed(long_enough):
            if replica := by_address.get(last_seen_at.get(key, "")):
                return replica
        return replicas[0]

    def remember(self, replica: Replica, prompt: pb.Prompt, answer: Sequence[int]) -> None:
        last_seen_at = self._addresses[replica.stage]
        for key in _prefix_keys(prompt, answer):
            last_seen_at[key] = replica.address

    def for_images(
        self, encoders: list[Replica], images: dict[int, MediaItem], scope: bytes
    ) -> EncoderShares:
        """Spreads a request's images, and the separate tiles of each, over the encoders."""
        shares: EncoderShares = defaultdict(dict)
        ring = sorted(encoders, key=lambda encoder: encoder.address)
        tokens_given: Counter[Replica] = Counter()
        for index, image in images.items():
            # To take one tile, an encoder must render the whole page.
            stays_whole = image.is_page and len(images) >= len(ring)
            if image.separate_tiles > 1 and len(ring) > 1 and not stays_whole:
                # By size and place, so that a changed image's unchanged tiles meet their cache.
                first = hashlib.sha256(repr(image.size).encode()).digest()[0]
                for tile in range(image.separate_tiles):
                    encoder = ring[(first + tile) % len(ring)]
                    shares[encoder].setdefault(index, []).append(tile)
            else:
                encoder = self._for_whole_image(encoders, _image_key(image, scope), tokens_given)
                tokens_given[encoder] += image.placeholders.rows
                shares[encoder][index] = []
        return shares

    def _for_whole_image(
        self, encoders: list[Replica], key: bytes, tokens_given: Counter[Replica]
    ) -> Replica:
        """The encoder that last saw the image, or else the one with least of this request."""
        last_seen_at = self._addresses[pb.STAGE_ENCODER]
        familiar = [each for each in encoders if each.address == last_seen_at.get(key)]
        encoder = familiar[0] if familiar else min(encoders, key=lambda each: tokens_given[each])
        last_seen_at[key] = encoder.address
        return encoder


def _image_key(image: MediaItem, scope: bytes) -> bytes:
    """An encoder caches an image apart for each scope, so another's copy is of no use."""
    return hashlib.sha256(image.key.encode() + scope).digest()[:8]


def _prefix_keys(prompt: pb.Prompt, answer: Sequence[int]) -> list[bytes]:
    token_ids = [*prompt.token_ids, *answer]
    keys = block_keys(prompt, STRIDE_TOKENS).of(token_ids, len(token_ids))
    return [key[:8] for key in keys]  # short, since a collision only misroutes
