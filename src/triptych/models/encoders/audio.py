"""How a family counts audio's tokens, and preprocesses it."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.models.encoders.encoder import Encoder, Tile
from triptych.models.encoders.placeholders import Placeholders


class AudioEncoder(Encoder):
    """A family's audio, which its audio tower encodes whole."""

    modality = pb.MODALITY_AUDIO
    option_names = ("use_audio_in_video",)
    takes_batches = is_bidirectional = False

    @property
    def token_id(self) -> int:
        return int(self.config.audio_token_id)

    @property
    def markups(self) -> tuple[str, ...]:
        return (self.processor.audio_token,)

    @property
    def sampling_rate(self) -> int:
        return int(self.processor.feature_extractor.sampling_rate)

    @property
    @abstractmethod
    def most_samples(self) -> int:
        """The longest audio that the processor takes without cutting it short."""

    @abstractmethod
    def count_rows(self, samples: int) -> int: ...

    @abstractmethod
    def expand(self, rows: int) -> Placeholders: ...

    def _fits(self, layout: pb.ImageLayout) -> bool:
        return layout.grid == pb.Grid() and len(layout.spans) == 1

    def preprocess(self, samples: NDArray[np.float32]) -> Tile:
        return dict(self.processor.feature_extractor([samples], return_tensors="pt"))
