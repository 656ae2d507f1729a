"""What differs between model families. Imports no torch: the gateway uses it too."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.media.expansion import Expansion, Tiling
from triptych.memory.layout import CacheLayout, FullKv, LayerCache
from triptych.models.processor import load_processor
from triptych.protocol.names import modality_name
from triptych.protocol.processor_options import SAMPLING_OPTIONS, given_options, merged

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from triptych.models.clips.audio import AudioFamily
    from triptych.models.clips.clip_family import ClipFamily
    from triptych.models.clips.video import VideoFamily

# One picture's `[rows, hidden]` tensors, which lie side by side in its embedding rows.
Features = tuple["Tensor", ...]
# The vision tower's inputs for one tile.
Tile = dict[str, "Tensor"]

# At low detail, a family without tiles fits an image to a square of this side, or to its area.
LOW_DETAIL_SIDE = 512

# What transformers' image processors hold at their peak, rounded up from measurements.
BYTES_PER_PICTURE_PIXEL = 20  # the picture, and their copies of it at that size
BYTES_PER_EDGE_PIXEL = 128  # the resampling weights, which matter for a very thin picture
BYTES_PER_RESIZED_PIXEL = 12
BYTES_PER_TOWER_PIXEL = 48  # these are floats


class Family(ABC):
    """All that is particular to one model family: its prompts, vision half and language half.

    Each file in `families/` subclasses it. Here a row is always an embedding row: what the language
    model reads in place of one image placeholder.
    """

    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    # The types of language model that it serves, if not the registry's `LANGUAGE_MODELS`.
    language_models: ClassVar[tuple[str, ...]] = ()
    # Options of `text_config` that are refused at start if they are set.
    refused_options: ClassVar[tuple[str, ...]] = ()
    # Whether it takes dynamic RoPE scaling, which in transformers begins only past the context.
    # Other engines may begin sooner, so leave it off in a family that runs on SGLang.
    serves_dynamic_rope: ClassVar[bool] = False
    # Attributes of the stock model's `.model`.
    vision_modules: ClassVar[tuple[str, ...]]
    language_module: ClassVar[str] = "language_model"
    tiling: ClassVar[Tiling] = Tiling.NONE
    # The `mm_processor_kwargs` that it takes.
    option_names: ClassVar[tuple[str, ...]] = ()
    # The tensor in an embedding file that holds `Expansion.stored_grid`.
    grid_name: ClassVar[str] = ""
    # Whether its tower lays a batch's images end to end, and marks their boundaries for attention.
    packs_images: ClassVar[bool] = False
    position_axes: ClassVar[int] = 1
    # Whether its decoder layers are built like Llama's, the one shape that the fused steps run.
    fits_fused_steps: bool = True
    # Whether SGLang takes this family's embeddings and then matches transformers.
    runs_on_sglang: ClassVar[bool] = False

    def __init__(self, folder: Path, config: Any) -> None:
        self._folder = folder
        self.config = config
        self.image_token_id: int = config.image_token_id

    @cached_property
    def processor(self) -> Any:
        return load_processor(self._folder, self.config)

    # Video and audio

    @property
    def modalities(self) -> list[pb.Modality.ValueType]:
        """What it takes besides text and images."""
        classes = self._video_class, self._audio_class
        return [each.modality for each in classes if each]

    @property
    def _video_class(self) -> type[VideoFamily] | None:
        return None

    @property
    def _audio_class(self) -> type[AudioFamily] | None:
        return None

    @cached_property
    def video(self) -> VideoFamily:
        if not self._video_class:
            raise InvalidRequest(f"this {self.title} model takes no video")
        return self._video_class(self, self._folder)

    @cached_property
    def audio(self) -> AudioFamily:
        if not self._audio_class:
            raise InvalidRequest(f"this {self.title} model takes no audio")
        return self._audio_class(self)

    def clips(self, modality: pb.Modality.ValueType) -> ClipFamily:
        """Raises `InvalidRequest` if the model lacks the modality."""
        return self.video if modality_name(modality) == "video" else self.audio

    def placeholder_id(self, modality: pb.Modality.ValueType) -> int:
        return self.clips(modality).token_id if modality else self.image_token_id

    # Resolution

    def standard_options(self, options: pb.ProcessorOptions) -> pb.ProcessorOptions:
        """Check each option, and give any that has two names by one of them."""
        names = self.option_names + (SAMPLING_OPTIONS if self._video_class else ())
        names += ("use_audio_in_video",) if self._video_class and self._audio_class else ()
        for name, value in given_options(options):
            if name not in names and (name, value) != ("use_audio_in_video", False):
                taken = ", ".join(names) or "none"
                raise InvalidRequest(
                    f"mm_processor_kwargs: {self.title} has no option {name}; it takes {taken}"
                )
            if value is not False and not 0 < value < math.inf:
                raise InvalidRequest(f"mm_processor_kwargs: {name} must be above 0, and finite")
        return merged(pb.ProcessorOptions(), options)

    def with_options(self, options: pb.ProcessorOptions) -> Self:
        """A copy whose processor has these standard options as its defaults."""
        if not options.ByteSize():
            return self
        family = copy.copy(self)
        family.processor = copy.copy(self.processor)
        family.processor.image_processor = copy.copy(self.processor.image_processor)
        try:
            family._apply_options(options)
        except ValueError as error:
            raise InvalidRequest(f"mm_processor_kwargs: {error}") from None
        return family

    def _apply_options(self, options: pb.ProcessorOptions) -> None:
        """Raises `ValueError` for a value that the processor cannot work with."""
        processor = self.processor.image_processor
        for field, value in options.ListFields():
            if field.name == "size":
                value = replace(processor.size, **dict(given_options(value)))
            setattr(processor, field.name, value)

    def coarser(self, most_rows: int) -> Iterator[pb.ProcessorOptions]:
        """Changes of options that may bring an image within `most_rows`, the mildest first."""
        return iter(())

    # Prompts

    def expand(self, width: int, height: int, low_detail: bool) -> Expansion:
        """Work out an image's tokens from its size alone, by the processor's own arithmetic."""
        try:
            return self._expand(width, height, low_detail)
        except (ValueError, ZeroDivisionError) as error:
            raise InvalidRequest(
                f"{self.title} cannot read {width} x {height} pixels: {error}"
            ) from None

    @abstractmethod
    def _expand(self, width: int, height: int, low_detail: bool) -> Expansion: ...

    def resized_size(self, width: int, height: int, low_detail: bool) -> tuple[int, int]:
        """The width and height of the largest picture that the processor makes of an image.

        By default it follows the stock image processor, as for CLIP, which may pad an image to a
        square, and scales it before it crops it.
        """
        processor = self.processor.image_processor
        size = processor.size
        if hasattr(processor, "pad_to_square") and processor.do_pad:
            side = max(width, height, size.shortest_edge or size.height)
            return side, side
        if not processor.do_resize:
            return width, height
        if not size.shortest_edge:
            return size.width or size.max_width, size.height or size.max_height
        scale = size.shortest_edge / min(width, height)
        if size.longest_edge:
            scale = min(scale, size.longest_edge / max(width, height))
        return round(width * scale), round(height * scale)

    def largest_size(self, max_pixels: int) -> tuple[int, int]:
        """The width and height of an image within `max_pixels` that takes the most tokens."""
        side = math.isqrt(max_pixels)
        return side, side

    def expand_embeddings(self, rows: int, stored_grid: tuple[int, ...]) -> Expansion | None:
        """Work out an embedding file's tokens, or return None if no image could have given it."""
        return self._placeholders(rows)

    @property
    def image_markup(self) -> str:
        """What a chat template writes for an image."""
        return str(self.processor.image_token)

    def _placeholders(self, rows: int, **details: Any) -> Expansion:
        return Expansion([self.image_token_id] * rows, rows, **details)

    def _count_rows(self, width: int, height: int, **options: Any) -> int:
        counts = self.processor._get_num_multimodal_tokens(image_sizes=[(height, width)], **options)
        return int(counts.num_image_tokens[0])

    def fits(self, image: pb.ImageLayout, token_ids: Sequence[int]) -> bool:
        """Whether a caller's grid agrees with its spans."""
        return image.grid == pb.Grid()

    # The vision half

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that make up one embedding row."""
        return {"embeddings": (self.config.text_config.hidden_size,)}

    def preprocessing_bytes(self, width: int, height: int, low_detail: bool) -> int:
        """The most memory that a decoded picture and the processor's copies of it take."""
        resized_width, resized_height = self.resized_size(width, height, low_detail)
        return (
            BYTES_PER_PICTURE_PIXEL * width * height
            + BYTES_PER_EDGE_PIXEL * (width + height + resized_width + resized_height)
            + BYTES_PER_RESIZED_PIXEL * resized_width * resized_height
            + BYTES_PER_TOWER_PIXEL * self._tower_pixels(width, height, low_detail)
        )

    def _tower_pixels(self, width: int, height: int, low_detail: bool) -> int:
        """How many pixels the vision tower reads for an image."""
        tile_side: int = self.config.vision_config.image_size
        return self.expand(width, height, low_detail).tiles * tile_side**2

    def preprocess(self, pictures: list[Image], low_detail: bool) -> Any:
        return self.processor.image_processor(pictures, return_tensors="pt")

    def embed(self, model: Any, inputs: Any) -> list[Features]:
        """Run the vision tower and projector on what `preprocess` returned, joined end to end."""
        output = model.model.get_image_features(**inputs, return_dict=True)
        return [(embeddings,) for embeddings in output.pooler_output]

    def split_into_tiles(self, picture: Image, low_detail: bool) -> list[Tile]:
        """Preprocess a picture into its tiles. Only a family that has tiles implements it."""
        raise NotImplementedError

    def embed_tiles(self, model: Any, tiles: Tile) -> Sequence[Tensor]:
        """Encode tiles that are stacked on a new first axis, into `[rows, hidden]` for each."""
        raise NotImplementedError

    def interleave(self, model: Any, tiles: Tensor, size: tuple[int, int]) -> Tensor:
        """Arrange the tiles' `[tiles, rows, hidden]` into the whole image's embedding rows."""
        raise NotImplementedError

    # The language half

    @property
    def layer_caches(self) -> list[LayerCache]:
        """What each decoder layer stores. The pool, the caches and the hand-off follow from it."""
        text = self.config.text_config
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return [FullKv(text.num_key_value_heads, head_size)] * int(text.num_hidden_layers)

    def cache_layout(self, block_size: int, item_bytes: int) -> CacheLayout:
        try:
            return CacheLayout(self.layer_caches, block_size, item_bytes)
        except ValueError as error:
            raise StartupError(f"this {self.title} model is not supported: {error}") from None

    def embed_tokens(self, decoder: Any, token_ids: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The tokens' embeddings, and any other arguments that the decoder needs of their ids."""
        return decoder.embed_tokens(token_ids), {}

    def cap_logits(self, logits: Tensor) -> Tensor:
        """Whatever the stock model does to the output of its head."""
        return logits

    def positions(self, model: Any, prompt: pb.Prompt) -> list[list[int]]:
        """The rotary position of each prompt token, along each of the model's axes."""
        return [list(range(len(prompt.token_ids)))]

    def prepare_decoder(self, decoder: Any) -> None:
        """Adjust the loaded language model, before it runs any step."""
        # Dynamic scaling begins past the context, where no request goes. Left on, it would read
        # the positions back from the device in every step, which a CUDA graph cannot do.
        if self.serves_dynamic_rope and decoder.rotary_emb.rope_type == "dynamic":
            decoder.rotary_emb.rope_type = "default"

    def decoder_arguments(self, is_image: Tensor, image_rows: Tensor) -> dict[str, Any]:
        """What the language model needs from embedding rows beyond `inputs_embeds`."""
        return {}
