"""Picks the fastest runner that passes the self-test."""

from typing import Any

import torch

from triptych.errors import StartupError
from triptych.runner.cpu.quantisation import is_int8
from triptych.runner.cpu.runner import NativeRunner
from triptych.runner.fast_paths import FastPaths
from triptych.runner.hf import HfRunner, UnsupportedAttention
from triptych.runner.interface import Runner, RunnerInputs
from triptych.runner.self_test import SelfTest


@torch.inference_mode()
def choose_runner(
    inputs: RunnerInputs, paths: FastPaths, most_sequences: int, most_tokens: int
) -> Runner:
    """The limits are those of one step."""
    try:
        if not inputs.cache.is_cuda:
            return _cpu_runner(inputs, paths)
        from triptych.runner.gpu.selection import gpu_runner  # Triton comes only with CUDA

        return gpu_runner(inputs, paths, most_sequences, most_tokens)
    except UnsupportedAttention as error:
        raise StartupError(f"the model's attention needs {error}, which is not served") from None


def _cpu_runner(inputs: RunnerInputs, paths: FastPaths) -> Runner:
    def native() -> Runner:
        return self_test.check(NativeRunner(inputs))

    self_test = SelfTest(inputs)
    if is_int8(inputs.model):  # a last bit can round an input the other way
        self_test.precision = torch.bfloat16
    can_be_native = inputs.cache.dtype != torch.float16 and inputs.family.fits_native_step
    if can_be_native and (runner := paths.attempt("native step", native)):
        _free_hf_weights(inputs.model)
        return runner
    return HfRunner(inputs)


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
