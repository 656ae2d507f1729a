"""Picks the fastest runner that passes the self-test."""

from typing import Any

import torch

from triptych.errors import StartupError
from triptych.runner.cpu.compiler import load_library
from triptych.runner.cpu.runner import NativeRunner
from triptych.runner.experts import choose_experts_kernel
from triptych.runner.fast_paths import FastPaths
from triptych.runner.gpu.graphs import GraphRecorder, GraphRunner
from triptych.runner.hf import HfRunner, UnsupportedAttention
from triptych.runner.interface import Runner, RunnerInputs
from triptych.runner.self_test import SelfTest, compared_with_plain


@torch.inference_mode()
def choose_runner(inputs: RunnerInputs, paths: FastPaths, most_sequences: int) -> Runner:
    inputs.family.prepare_decoder(inputs.model.get_decoder())
    choose_experts_kernel(inputs)
    try:
        self_test = SelfTest(inputs)
    except UnsupportedAttention as error:
        raise StartupError(f"the model's attention needs {error}, which is not served") from None
    if inputs.cache.is_cuda:
        return _on_gpu(inputs, self_test, paths, most_sequences) or HfRunner(inputs)
    return _on_cpu(inputs, self_test, paths) or HfRunner(inputs)


def _on_cpu(inputs: RunnerInputs, self_test: SelfTest, paths: FastPaths) -> Runner | None:
    def native() -> Runner:
        runner = NativeRunner(inputs, load_library("step"))
        return self_test.check(runner)

    if inputs.cache.dtype != torch.float32 or not inputs.family.fits_fused_steps:
        return None
    if runner := paths.attempt("native step", native):
        _free_hf_weights(inputs.model)
    return runner


def _free_hf_weights(model: Any) -> None:
    """Free the HF layers, since the native step has its own copy of them.

    The embedding table stays, in bfloat16 if that holds it exactly.
    """
    decoder = model.get_decoder()
    del decoder.layers, model.lm_head
    table = decoder.embed_tokens.weight
    narrow = table.bfloat16()
    if torch.equal(narrow, table):
        table.data = narrow


def _on_gpu(
    inputs: RunnerInputs, self_test: SelfTest, paths: FastPaths, most_sequences: int
) -> Runner | None:
    def fused() -> Runner:
        from triptych.runner.gpu.fused import FusedRunner  # Triton comes only with CUDA

        return self_test.check(FusedRunner(inputs))

    def hf_layers() -> Runner:
        from triptych.runner.attention.triton_kernel import TritonAttention

        self_test.check(HfRunner(inputs, compared_with_plain(TritonAttention)))
        return HfRunner(inputs, TritonAttention)

    def graphs(step: Runner) -> Runner:
        runner = GraphRunner(step, inputs, most_sequences, GraphRecorder())
        # Such layers may magnify rounding, so their graphs are compared with the same kernels.
        reference = runner.without_graphs() if isinstance(step, HfRunner) else None
        return self_test.check(runner, reference)

    step = paths.attempt("fused step", fused) if inputs.family.fits_fused_steps else None
    step = step or paths.attempt("attention kernel", hf_layers)
    if step is None:
        return None
    return paths.attempt("CUDA graphs", lambda: graphs(step)) or step
