"""What drafts cost each kind of runner. Only the figures for a CPU are measured."""

from dataclasses import replace

from triptych.engine.drafts.costs import DraftCosts
from triptych.runner.cpu.runner import NativeRunner
from triptych.runner.experts import expert_layers
from triptych.runner.interface import Runner, RunnerInputs

NATIVE = DraftCosts(base_tokens=6, fixed_steps=0.02, least_promise=0.03, most_sequences=16)
# torch's product of a few rows is much slower than that of one.
TORCH_ON_CPU = DraftCosts(base_tokens=5, fixed_steps=0.7, least_promise=0.1, most_sequences=16)
# A GPU idles while the host drafts and verifies, which takes longer for each sequence.
GPU = DraftCosts(base_tokens=24, fixed_steps=0.1, least_promise=0.3, most_sequences=8)
REWIND_STEPS = 1.5  # a recurrent state takes a second pass, and a prompt's kernels for both


def draft_costs(runner: Runner, inputs: RunnerInputs) -> DraftCosts:
    if isinstance(runner, NativeRunner):
        return NATIVE
    costs = GPU if inputs.cache.is_cuda else TORCH_ON_CPU
    if inputs.layout.state_rows:
        costs = replace(costs, fixed_steps=costs.fixed_steps + REWIND_STEPS, least_promise=0.6)
    if expert_layers(inputs.model):  # each token has the weights of other experts read
        costs = replace(costs, base_tokens=costs.base_tokens / 4)
    return costs
