"""An image file, or the pages of a TIFF."""

from collections.abc import Callable
from functools import partial

from PIL.Image import Image

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.image.decoding import (
    ImageHeader,
    load_image,
    read_page_headers,
    reading_revision,
    reduced_size,
)
from triptych.models.encoders.encoder import Tile, Tiling
from triptych.models.encoders.image import ImageEncoder
from triptych.models.encoders.pixels import PIXELS
from triptych.multimodal.item import MediaFile, MediaItem, Pixels, TowerInput, Units
from triptych.multimodal.keys import CacheKeys, revised_image_key, tile_key
from triptych.multimodal.processor import MediaContext, MediaProcessor, ReadStore
from triptych.rpc.admission import Reservation

# An item's pixels, and its `reading_revision`. Each is called on a thread, if it is needed.
Decoder = tuple[Callable[[], Image], Callable[[], int]]


class ImageProcessor(MediaProcessor):
    """Reads only headers to measure, and decodes on the service's threads."""

    def __init__(self, context: MediaContext, file: MediaFile, data: bytes) -> None:
        super().__init__(context, file, data)
        # By an item's key: how many times smaller it is decoded, and the memory that this takes.
        self._decoding: dict[str, tuple[int, int]] = {}

    async def measure(self, memory: Reservation) -> list[MediaItem]:
        def measure_pages() -> list[MediaItem]:
            count, headers = read_page_headers(self.data, self.context.settings, self.file.pages)
            keys = CacheKeys(self.data)
            return [
                self._item(keys, header, pb.Page(number=number) if count > 1 else None)
                for number, header in headers
            ]

        return await self.context.run(measure_pages)

    async def verify(self, item: MediaItem, memory: Reservation) -> None:
        _, decoding_bytes = self._decoding[item.key]
        with await self.context.pixel_memory.take(decoding_bytes, memory):
            decode, _ = await self._decoder(item)
            await self.context.run(decode)

    def known_keys(self, units: Units) -> list[bytes] | None:
        return None if units.item.separate_tiles else [units.key]

    def memory_bytes(self, units: Units) -> int:
        item = units.item
        _, decoding_bytes = self._decoding[item.key]
        return max(
            decoding_bytes, self._encoder(item).preprocessing_bytes(*item.size, _is_low(item))
        )

    async def pixels(self, units: Units, read_store: ReadStore) -> list[tuple[bytes, TowerInput]]:
        cut = self._cut_tiles if units.item.separate_tiles else self._cut_whole
        return await self.context.run(cut, units, await self._decoder(units.item), read_store)

    def _item(self, keys: CacheKeys, header: ImageHeader, page: pb.Page | None) -> MediaItem:
        reading = self.file.resolution.read(header, self.file.detail == pb.IMAGE_DETAIL_LOW)
        message = pb.Image(
            detail=pb.IMAGE_DETAIL_LOW if reading.low_detail else pb.IMAGE_DETAIL_UNSPECIFIED,
            page=page,
            processor_options=reading.options if reading.options.ByteSize() else None,
        )
        key, size = keys.of(message), reduced_size(header.size, reading.reduction)
        self._decoding[key] = reading.reduction, header.decoding_bytes_at(reading.reduction)
        is_separate = self.context.family.images.tiling is Tiling.SEPARATE
        tiles = reading.placeholders.tiles if is_separate else 0
        return MediaItem(self, message, reading.placeholders, key, size, tiles)

    async def _decoder(self, item: MediaItem) -> Decoder:
        reduction, _ = self._decoding[item.key]
        page = self.data, self.context.settings, item.message.page.number or 1
        return partial(load_image, *page, reduction), partial(reading_revision, *page)

    def _encoder(self, item: MediaItem) -> ImageEncoder:
        return self.context.family.images.with_options(item.message.processor_options)

    def _cut_whole(
        self, units: Units, decoder: Decoder, read_store: ReadStore
    ) -> list[tuple[bytes, TowerInput]]:
        """A whole image is stored by its file, so a store may hold an earlier reading of that."""
        (decode, revision), item = decoder, units.item
        number = revision() if self.context.has_store else 0  # it opens the file twice more
        # No page was stored before revision 1.
        store_key = revised_image_key(units.key, 0 if item.is_page and number == 1 else number)
        if (stored := read_store(store_key)) is not None:
            return [(units.key, stored)]
        image, encoder = decode(), self.context.family.images
        tiles = self._preprocess(item, image)
        keys = [self._key(tile, units) for tile in tiles if encoder.tiling is Tiling.INTERLEAVED]
        store_as = self._store_key(store_key)
        return [
            (units.key, Pixels(encoder, tiles, encoder.normalisation, store_as, image.size, keys))
        ]

    def _cut_tiles(
        self, units: Units, decoder: Decoder, read_store: ReadStore
    ) -> list[tuple[bytes, TowerInput]]:
        tiles, due = self._preprocess(units.item, decoder[0]()), units.item.separate_tiles
        if len(tiles) != due:
            raise InvalidRequest(f"it has {len(tiles)} tiles where {due} were due")
        encoder = self.context.family.images
        inputs: list[tuple[bytes, TowerInput]] = []
        for index in units.indices:
            # Copied, or one waiting tile would keep all the others in memory.
            tile = {name: tensor.clone() for name, tensor in tiles[index].items()}
            stored = read_store(key := self._key(tile, units))
            pixels = Pixels(encoder, [tile], encoder.normalisation, self._store_key(key))
            inputs.append((key, pixels if stored is None else stored))
        return inputs

    def _key(self, tile: Tile, units: Units) -> bytes:
        """Embedding stores hold tiles by their floats."""
        encoder = self.context.family.images
        floats = encoder.normalised(tile[PIXELS], encoder.normalisation)
        return tile_key(tile | {PIXELS: floats}, units.scope)

    def _preprocess(self, item: MediaItem, image: Image) -> list[Tile]:
        try:
            return self._encoder(item).split_into_tiles(image, _is_low(item))
        except ValueError as error:  # how processors refuse a size
            raise InvalidRequest(f"it cannot be preprocessed: {error}") from None


def _is_low(item: MediaItem) -> bool:
    return item.message.detail == pb.IMAGE_DETAIL_LOW
