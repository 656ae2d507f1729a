"""Names each KV block of a sequence by all that its keys and values depend on."""

import hashlib
from array import array
from collections.abc import Iterator, Mapping, Sequence


class BlockKeys:
    """`images` has, at each image's first position, what identifies it, or None if nothing does.

    No block from an unidentified image onwards has a key.
    """

    def __init__(self, block_size: int, salt: str, images: Mapping[int, bytes | None]) -> None:
        self.block_size = block_size
        self._chain = [hashlib.sha256(salt.encode()).digest()]
        self._images: dict[int, bytes] = {}  # by block
        self._end = min((at for at, name in images.items() if name is None), default=2**62)
        for at, name in images.items():
            mark = hashlib.sha256(b"%d %b" % (at, name or b"")).digest()
            self._images[at // block_size] = self._images.get(at // block_size, b"") + mark

    def of(self, token_ids: Sequence[int], count: int, start: int = 0) -> Iterator[bytes]:
        """The keys, from block `start`, of the full blocks in the first `count` tokens."""
        size = self.block_size
        for block in range(start, min(count, self._end) // size):
            while (new := len(self._chain) - 1) <= block:
                tokens = array("I", token_ids[new * size : (new + 1) * size]).tobytes()
                content = self._chain[-1] + tokens + self._images.get(new, b"")
                self._chain.append(hashlib.sha256(content).digest())
            yield self._chain[block + 1]
