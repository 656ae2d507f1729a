"""Audio, which an audio tower encodes whole."""

import hashlib
import math

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.headers import AudioHeader
from triptych.media.pages import select_pages
from triptych.models.encoders.audio import AudioEncoder
from triptych.multimodal.item import MediaItem, Pixels, TowerInput, Units
from triptych.multimodal.keys import CacheKeys
from triptych.multimodal.processor import MediaProcessor, ReadStore
from triptych.rpc.admission import Reservation

BYTES_PER_SAMPLE = 200  # the feature extractor's windows overlap, and are complex doubles


class AudioProcessor(MediaProcessor):
    """Given `pages`, it cuts the audio into the fewest equal parts that the model can hear."""

    reader_class = "triptych.media.audio:AudioFile"

    async def measure(self, memory: Reservation) -> list[MediaItem]:
        """It decodes the audio once, only to count its samples."""
        encoder, rate = self._encoder, self._encoder.sampling_rate
        header: AudioHeader = await self.reader.call("header")
        check_duration(header.seconds, self.context.settings.max_audio_seconds, "audio")
        self._samples = samples = await self.reader.call("count_samples", rate)
        self._parts = parts = math.ceil(samples / encoder.most_samples)
        if parts > 1 and not self.file.pages:  # the processor would drop the rest without a word
            raise InvalidRequest(
                f"it lasts {samples / rate:.2f} s, but {encoder.title} hears at most "
                f"{encoder.most_samples / rate:g} s at a time. Send it in several parts"
            )
        if not encoder.count_rows(samples // parts):
            raise InvalidRequest(f"it lasts {samples / rate:.3f} s, which is too short to hear")
        keys = CacheKeys(self.data)

        def item(number: int) -> MediaItem:
            page = pb.Page(number=number) if parts > 1 else None
            message = pb.Image(modality=pb.MODALITY_AUDIO, page=page)
            key = keys.of(message)
            if header.track:  # a store may hold the first track under the plain key
                key = hashlib.sha256(f"{key} track {header.track}".encode()).hexdigest()
            rows = encoder.count_rows(len(self._span(number)))
            return MediaItem(self, message, encoder.expand(rows), key)

        return await self.context.run(list, map(item, select_pages(self.file.pages, parts, parts)))

    def memory_bytes(self, units: Units) -> int:
        return BYTES_PER_SAMPLE * self._encoder.most_samples

    async def pixels(self, units: Units, read_store: ReadStore) -> list[tuple[bytes, TowerInput]]:
        if (stored := await self.context.run(read_store, units.key)) is not None:
            return [(units.key, stored)]
        encoder, span = self._encoder, self._span(units.item.message.page.number or 1)
        samples = await self.reader.call("samples", encoder.sampling_rate, span)
        features = await self.context.run(encoder.preprocess, samples)
        return [(units.key, Pixels(encoder, [features], None, self._store_key(units.key)))]

    @property
    def _encoder(self) -> AudioEncoder:
        return self.context.family.encoder_of(AudioEncoder)

    def _span(self, part: int) -> range:
        return range(self._samples * (part - 1) // self._parts, self._samples * part // self._parts)


def check_duration(seconds: float, limit: float, kind: str) -> None:
    if seconds > limit:
        raise InvalidRequest(
            f"it lasts {seconds:.1f} s, over the limit of {limit:g} s (--max-{kind}-seconds)"
        )
