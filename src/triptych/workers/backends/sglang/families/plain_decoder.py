"""Any family whose language model is a plain decoder, on SGLang's own code for that decoder.

SGLang has most of those families only with their towers built in, or not at all.
"""

import re
from collections.abc import Iterable
from typing import Any

from sglang.srt.managers.mm_utils import general_mm_embed_routine
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.ministral3 import Ministral3ForCausalLM
from sglang.srt.models.qwen2 import Qwen2ForCausalLM
from sglang.srt.models.qwen3 import Qwen3ForCausalLM
from torch import Tensor, nn

DECODERS = {
    "llama": LlamaForCausalLM,
    "mistral": LlamaForCausalLM,
    "ministral3": Ministral3ForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
}
# Each family, and each version of transformers, saves the decoder under another prefix.
DECODER_WEIGHT = re.compile(r"(?:^|\.)(lm_head\.|(?:embed_tokens|layers|norm)\.)(.*)")


class TriptychPlainDecoder(nn.Module):
    """A causal language model that takes embeddings at its placeholders."""

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__()
        self.config = config
        self.decoder = DECODERS[config.text_config.model_type](config.text_config, quant_config)

    @property
    def model(self) -> Any:
        """Where SGLang looks for the layers."""
        return self.decoder.model

    def get_image_feature(self, items: Any) -> Tensor:
        raise NotImplementedError("the embeddings come from an encoder")

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        hidden = general_mm_embed_routine(
            input_ids, forward_batch, self.model, multimodal_model=self, positions=positions
        )
        return self.decoder.logits_processor(input_ids, hidden, self.decoder.lm_head, forward_batch)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.decoder.load_weights((_in_decoder(name), tensor) for name, tensor in weights)


def _in_decoder(stored: str) -> str:
    if not (found := DECODER_WEIGHT.search(stored)):
        return stored
    return ("" if found[1] == "lm_head." else "model.") + found[1] + found[2]


EntryClass = TriptychPlainDecoder
