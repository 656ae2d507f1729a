"""Gated DeltaNet on a packed batch, with `flash-linear-attention`'s kernels.

transformers' layer would have each answer's state copied out of the pool and back at every step.
That triples its bytes, which at 64 streams are then more than the weights'.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, cast

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd
from torch import Tensor
from torch.nn.functional import silu, softplus

from triptych.memory.layout import RecurrentState
from triptych.runner.batch import Batch
from triptych.runner.interface import RunnerInputs
from triptych.runner.recurrent import PagedStates, RecurrentStep
from triptych.runner.tensors import indices_on

CHUNK_TOKENS = 64
NORM_EPSILON = 1e-6  # transformers' own, for queries and keys


@dataclass(frozen=True)
class DeltaNetStep:
    """A `RecurrentStep` that can be compiled, all but its `rule`."""

    # No axis counts the sequences alone, or a single one would need code of its own.
    earlier_inputs: Tensor  # of the convolution: [sequences * (its width - 1), channels]
    # Indices into the earlier inputs, followed by the step's own.
    taps: Tensor  # [tokens, width]: what the convolution reads for each token
    kept: Tensor  # the next step's earlier inputs
    originals: Tensor  # [tokens]: each token itself or, for a graph's padding, the one it repeats
    rule: Callable[..., Tensor]  # `DeltaNetStates._rule` of one layer

    def __call__(self, module: Any, hidden: Tensor) -> Tensor:
        inputs = torch.cat((self.earlier_inputs.to(hidden.dtype), module.in_proj_qkv(hidden)))
        weights = module.conv1d.weight[:, 0].float().unbind(1)
        mixed = sum(inputs[self.taps[:, at]] * weight for at, weight in enumerate(weights))
        widths = [module.key_dim, module.key_dim, module.value_dim]
        query, key, value = silu(cast(Tensor, mixed).to(hidden.dtype)).split(widths, dim=1)
        decay = softplus(module.in_proj_a(hidden).float() + module.dt_bias)
        outputs = self.rule(
            _unit_heads(module, query),
            _unit_heads(module, key),
            value.unflatten(1, (module.num_v_heads, -1)).contiguous(),
            -module.A_log.float().exp() * decay,
            module.in_proj_b(hidden).sigmoid(),
            inputs[self.kept].float(),
        )
        gate = module.in_proj_z(hidden).unflatten(1, (module.num_v_heads, -1))
        result: Tensor = module.out_proj(module.norm(outputs[self.originals], gate).flatten(1))
        return result


def _unit_heads(module: Any, values: Tensor) -> Tensor:
    """Give each head a length of one, and repeat it for the value heads that share it."""
    heads: Tensor = values.unflatten(1, (module.num_k_heads, -1)).float()
    heads = heads * (heads.square().sum(2, keepdim=True) + NORM_EPSILON).rsqrt()
    return heads.to(values.dtype).repeat_interleave(module.num_v_heads // module.num_k_heads, 1)


class DeltaNetStates(PagedStates):
    """Answers update their states where they lie, and all of a step's prompts take one call."""

    def __init__(self, inputs: RunnerInputs, batch: Batch) -> None:
        super().__init__(inputs, batch)
        state = cast(RecurrentState, inputs.layout.state)
        self._heads, *head_shape = state.recurrent_shape
        if self.recurrent.indices.shape[2] != self._heads:
            raise NotImplementedError("with this --block-size, a head's state lies in two rows")
        self._head_states = self.recurrent.pieces.view(-1, 1, *head_shape)
        self._answers = len(list(takewhile((1).__eq__, batch.query_lengths)))
        self._taps, self._kept = _convolution_indices(batch, state.convolution_shape[0])
        self._originals, self._head_starts = self._find_padding(batch)
        prompt_lengths = batch.query_lengths[self._answers :]
        self._chunks = _chunks(prompt_lengths, batch.token_ids.device) if prompt_lengths else {}

    def of_layer(self, layer: int) -> RecurrentStep:
        earlier, rule = self.convolution.load(layer).flatten(0, 1), partial(self._rule, layer)
        return DeltaNetStep(earlier, self._taps, self._kept, self._originals, rule)

    def _find_padding(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A graph's padding repeats a sequence, whose state must not be advanced twice.

        So the kernel is given no tokens for it. To the kernel, each head is a sequence.
        """
        arange = partial(torch.arange, device=batch.token_ids.device)
        originals, head_starts = (
            arange(len(batch.token_ids)),
            arange(self._answers * self._heads + 1),
        )
        if self._answers < len(originals):
            return originals, head_starts
        first_pieces = self.recurrent.indices[0, :, 0]
        first_equals = (first_pieces[:, None] == first_pieces).int().argmax(1)
        return first_equals, head_starts.minimum((first_equals.max() + 1) * self._heads)

    def _rule(self, layer: int, *tensors: Tensor) -> Tensor:
        """Takes each token's query, key, value, decay and beta, and then the inputs to keep."""
        *of_tokens, kept_inputs = tensors
        self.convolution.store(kept_inputs, layer)
        outputs = torch.empty_like(of_tokens[2])
        count = self._answers
        if count:
            self._advance_answers(layer, outputs[:count], *(each[:count] for each in of_tokens))
        if count < len(outputs):
            prompts = layer, slice(count, None)
            outputs[None, count:], states = chunk_gated_delta_rule(
                *(each[None, count:] for each in of_tokens),
                initial_state=self.recurrent.load(*prompts),
                output_final_state=True,
                **self._chunks,
            )
            self.recurrent.store(states, *prompts)
        return outputs

    def _advance_answers(self, layer: int, *tensors: Tensor) -> None:
        """Of fla's kernels, only KDA's takes states by index. It is the same rule, except that
        each of a key's channels has its own decay."""
        outputs, query, key, value, decay, beta = (
            each.flatten(0, 1)[None, :, None] for each in tensors
        )
        fused_recurrent_kda_fwd(
            query,
            key,
            value,
            decay[..., None].expand(key.shape).contiguous(),
            beta,
            initial_state=self._head_states,
            output_final_state=True,
            cu_seqlens=self._head_starts,
            ssm_state_indices=self.recurrent.indices[layer, : self._answers].flatten(),
            out=outputs,
        )


def _convolution_indices(batch: Batch, earlier: int) -> tuple[Tensor, Tensor]:
    """Return `DeltaNetStep.taps` and `kept`."""
    arange = partial(torch.arange, device=batch.token_ids.device)
    starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
    tokens = arange(len(batch.token_ids))
    sequences = torch.searchsorted(ends, tokens, right=True)
    read = tokens[:, None] + arange(-earlier, 1)
    in_sequence = read - starts[sequences, None]
    in_state = (sequences[:, None] + 1) * earlier + in_sequence
    taps = torch.where(in_sequence < 0, in_state, read + len(starts) * earlier)
    return taps, taps[ends - 1][:, 1:].flatten().contiguous()


def _chunks(lengths: list[int], device: torch.device) -> dict[str, Tensor]:
    """Where the prompts and their chunks begin. fla would wait for the device to find out."""
    starts = [0, *accumulate(lengths)]
    counts = [-(-length // CHUNK_TOKENS) for length in lengths]
    chunks = [(prompt, chunk) for prompt, count in enumerate(counts) for chunk in range(count)]
    return {
        "cu_seqlens": indices_on(device, starts),
        "cu_seqlens_cpu": torch.tensor(starts),
        "chunk_indices": indices_on(device, chunks),
    }
