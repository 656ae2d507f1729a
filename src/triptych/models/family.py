"""What differs between model families. Imports no torch: the gateway uses it too."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, cast

from triptych import v1 as pb
from triptych.errors import InvalidRequest, StartupError
from triptych.memory.layout import CacheLayout, FullKv, LayerCache
from triptych.models.encoders.encoder import Encoder
from triptych.models.encoders.image import ImageEncoder
from triptych.models.processor import load_processor
from triptych.protocol.names import modality_name
from triptych.settings import DEFAULT_PDF_DPI

if TYPE_CHECKING:
    from torch import Tensor

Kind = TypeVar("Kind", bound=Encoder)


class Recipe(NamedTuple):
    """The `PageRecipe` message, as plain data. Its defaults suit a general model."""

    prompt: str = (
        "Convert this page to Markdown. Copy all of its text exactly, in reading order. Write "
        "tables as Markdown tables, and formulas in LaTeX. Answer with the Markdown alone."
    )
    dpi: int = DEFAULT_PDF_DPI
    format: str = "markdown"


class Family:
    """A kind of language model, with an encoder for each modality that it takes.

    Each file in `families/` subclasses it.
    """

    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    encoder_classes: ClassVar[tuple[type[Encoder], ...]] = ()
    # The types of language model that it serves, if not the registry's `LANGUAGE_MODELS`.
    language_models: ClassVar[tuple[str, ...]] = ()
    # Options of `text_config` that are refused at start if they are set.
    refused_options: ClassVar[tuple[str, ...]] = ()
    # Whether it takes dynamic RoPE scaling, which in transformers begins only past the context.
    serves_dynamic_rope: ClassVar[bool] = False
    # Attributes of the HF model's `.model`, which without encoders is the language model itself.
    encoder_modules: ClassVar[tuple[str, ...]]
    language_module: ClassVar[str] = "language_model"
    position_axes: ClassVar[int] = 1
    # Whether its decoder layers are built like Llama's, the one shape that the native step runs.
    fits_native_step: bool = True
    # Whether SGLang's own model of it matches transformers. One with a plain decoder needs none.
    runs_on_sglang: ClassVar[bool] = False
    # What that model reads from the config, where its default is not what transformers does.
    sglang_config: ClassVar[dict[str, Any]] = {}
    page_recipe = Recipe()

    def __init__(self, folder: Path, config: Any) -> None:
        self._folder = folder
        self.config = config
        self.text_config = config.get_text_config()

    @cached_property
    def processor(self) -> Any:
        return load_processor(self._folder, self.config)

    @cached_property
    def encoders(self) -> dict[pb.Modality.ValueType, Encoder]:
        parts = self.title, self._folder, self.config, self.processor
        encoders = [each(*parts) for each in self.encoder_classes]
        return {each.modality: each for each in encoders if each.is_present}

    def encoder(self, modality: pb.Modality.ValueType) -> Encoder:
        if modality not in self.encoders:
            raise InvalidRequest(f"this {self.title} model takes no {modality_name(modality)}")
        return self.encoders[modality]

    def encoder_of(self, kind: type[Kind]) -> Kind:
        return cast(Kind, self.encoder(kind.modality))

    @property
    def images(self) -> ImageEncoder:
        return self.encoder_of(ImageEncoder)

    @property
    def image_token_ids(self) -> set[int]:
        """The token that in a prompt must always stand for an embedding row, if there is one."""
        return {self.images.token_id} if self.encoders else set()

    @property
    def language_path(self) -> str:
        return f"model.{self.language_module}".removesuffix(".")

    def is_of_an_encoder(self, parameter: str) -> bool:
        return parameter.startswith(tuple(f"model.{each}" for each in self.encoder_modules))

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that make up one embedding row."""
        return {"embeddings": (self.text_config.hidden_size,)}

    @property
    def layer_caches(self) -> list[LayerCache]:
        """What each decoder layer stores. The pool, the caches and the hand-off follow from it."""
        text = self.text_config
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
        """Whatever the HF model does to the output of its head."""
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

    def decoder_arguments(self, image_indices: Tensor, image_rows: Tensor) -> dict[str, Any]:
        """What the language model needs, beyond `inputs_embeds`, of the rows at these tokens."""
        return {}
