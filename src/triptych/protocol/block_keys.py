"""Names each KV block of a sequence by all that its keys and values depend on."""

import hashlib
from array import array
from collections.abc import Iterator, Mapping, Sequence


class BlockKeys:
    """The prefix-cache keys of one sequence's KV blocks, as a chain of hashes.

    Each key covers the scope, and every token and image up to its block's end. `images` maps each
    image's first position to what identifies it, or to None if nothing does. No block from an
    unidentified image onwards has a key.
    """

    def __init__(self, block_size: int, scope: bytes, images: Mapping[int, bytes | None]) -> None:
        self.block_size = block_size
        self._chain = [hashlib.sha256(scope).digest()]
        self._images: dict[int, bytes] = {}  # the digests of the images that begin in each block
        unidentified = [position for position, identity in images.items() if identity is None]
        self._end = min(unidentified, default=2**62)
        for position, identity in images.items():
            digest = hashlib.sha256(b"%d %b" % (position, identity or b"")).digest()
            block = position // block_size
            self._images[block] = self._images.get(block, b"") + digest

    def of(self, token_ids: Sequence[int], count: int, start: int = 0) -> Iterator[bytes]:
        """Yield the keys of the full blocks in the first `count` tokens, from block `start`."""
        size = self.block_size
        for block in range(start, min(count, self._end) // size):
            while len(self._chain) <= block + 1:
                new = len(self._chain) - 1  # the first block that has no key yet
                tokens = array("I", token_ids[new * size : (new + 1) * size]).tobytes()
                content = self._chain[-1] + tokens + self._images.get(new, b"")
                self._chain.append(hashlib.sha256(content).digest())
            yield self._chain[block + 1]
