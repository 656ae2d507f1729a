"""How a family writes a sound's prompt, and encodes it."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from triptych import v1 as pb
from triptych.media.expansion import Expansion
from triptych.models.clips.clip_family import ClipFamily

if TYPE_CHECKING:
    from torch import Tensor

    from triptych.models.family import Tile


class AudioFamily(ClipFamily):
    """The part of a `Family` that is about sound, which its audio tower encodes whole."""

    modality = pb.MODALITY_AUDIO

    @property
    def token_id(self) -> int:
        return int(self._family.config.audio_token_id)

    @property
    def markups(self) -> tuple[str, ...]:
        return (self._family.processor.audio_token,)

    @property
    def sampling_rate(self) -> int:
        return int(self._family.processor.feature_extractor.sampling_rate)

    @property
    @abstractmethod
    def most_samples(self) -> int:
        """The longest sound that the processor takes without cutting it short."""

    @abstractmethod
    def count_rows(self, samples: int) -> int: ...

    @abstractmethod
    def expand(self, rows: int) -> Expansion: ...

    def fits(self, layout: pb.ImageLayout) -> bool:
        return layout.grid == pb.Grid() and len(layout.spans) == 1

    def preprocess(self, samples: NDArray[np.float32]) -> Tile:
        return dict(self._family.processor.feature_extractor([samples], return_tensors="pt"))

    @abstractmethod
    def embed(self, model: Any, inputs: Tile) -> Tensor:
        """Run the audio tower and projector on one sound, into `[rows, hidden]`."""
