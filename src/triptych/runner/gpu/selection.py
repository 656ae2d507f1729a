"""Builds a GPU's runner, by adding to the plain one each fast path that passes its check."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from triptych.runner.attention.flash import FlashAttention
from triptych.runner.attention.triton_kernel import TritonAttention
from triptych.runner.experts import choose_experts_kernel
from triptych.runner.fast_paths import FastPaths
from triptych.runner.gpu.comparisons import comparing_attention, comparing_layers, comparing_states
from triptych.runner.gpu.graphs import GraphRecorder, GraphRunner
from triptych.runner.gpu.layers import call_compiled, compiled_layer
from triptych.runner.hf import HfRunner
from triptych.runner.interface import AttentionFactory, Runner, RunnerInputs
from triptych.runner.projections import stack_projections
from triptych.runner.recurrent import PagedStates
from triptych.runner.sampling.filters import compile_top_p
from triptych.runner.self_test import SelfTest

# Long enough to pass the published models' windows, and for the kernel to split a context.
CHECKED_TOKENS = 1100
FEW_TOKENS = 2


def gpu_runner(
    inputs: RunnerInputs, paths: FastPaths, most_sequences: int, most_tokens: int
) -> Runner:
    choose_experts_kernel(inputs)
    # One short of a full batch, so that a graph pads it.
    self_test = SelfTest(inputs, most_sequences - 1, CHECKED_TOKENS)
    runner = HfRunner(inputs)

    def add(name: str, build: Callable[[SelfTest, HfRunner], HfRunner]) -> bool:
        nonlocal runner
        faster = paths.attempt(name, lambda: build(self_test, runner))
        runner = faster or runner
        return faster is not None

    has_kernel = add("attention kernel", partial(_with_attention, TritonAttention))
    if has_kernel and inputs.cache.dtype != torch.float32:
        add("FlashAttention", partial(_with_attention, FlashAttention))
    if inputs.layout.state:
        add("recurrent kernels", _with_recurrent_kernels)
    add("compiled layers", partial(_with_compiled_layers, most_tokens))
    vocabulary = inputs.family.text_config.vocab_size
    paths.attempt("compiled top-p", lambda: compile_top_p(vocabulary, inputs.cache.device))
    if not has_kernel:  # plain attention reads the contexts' lengths on the host
        return runner
    return (
        paths.attempt("CUDA graphs", lambda: _in_graphs(self_test, runner, most_sequences))
        or runner
    )


def _with_attention(attention: AttentionFactory, self_test: SelfTest, runner: HfRunner) -> HfRunner:
    runner = replace(runner, attention=attention)
    self_test.logits(comparing_attention(runner))
    return runner


def _with_recurrent_kernels(self_test: SelfTest, runner: HfRunner) -> HfRunner:
    from triptych.runner.gpu.delta_net import DeltaNetStates  # fla comes with the CUDA extras

    runner = replace(runner, states=DeltaNetStates)
    self_test.logits(comparing_states(runner))
    return runner


def _with_compiled_layers(most_tokens: int, self_test: SelfTest, runner: HfRunner) -> HfRunner:
    if runner.inputs.layout.state and runner.states is PagedStates:
        raise NotImplementedError("they need the recurrent kernels")
    stack_projections(runner.inputs.model.get_decoder())
    runner = replace(runner, call_layer=call_compiled)
    comparison = comparing_layers(runner)
    with compiled_layer.warming_up():
        self_test.logits(comparison)
        # Experts take other code at both ends: transformers' for few tokens, and torch's for many.
        for tokens in (FEW_TOKENS, most_tokens):
            comparison(self_test.prompts_step(tokens))
    return runner


def _in_graphs(self_test: SelfTest, step: HfRunner, most_sequences: int) -> Runner:
    runner = GraphRunner(step, step.inputs, most_sequences, GraphRecorder())
    return self_test.check(runner, runner.without_graphs())
