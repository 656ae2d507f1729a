"""Picks the fastest runner that passes its trial."""

from functools import cache
from typing import Any

import torch

from triptych.engine.fast.cpu.compiler import load_library
from triptych.engine.fast.cpu.runner import NativeRunner
from triptych.engine.fast.gpu.graphs import GraphRunner, Recorder
from triptych.engine.fast.paths import FastPaths
from triptych.engine.fast.trial import Trial
from triptych.engine.runner import Parts, Runner, StockRunner


@torch.inference_mode()
def choose_runner(parts: Parts, paths: FastPaths, most_sequences: int) -> Runner:
    if parts.cache.is_cuda:
        return _on_gpu(parts, paths, most_sequences) or StockRunner(parts)
    return _on_cpu(parts, paths) or StockRunner(parts)


def _on_cpu(parts: Parts, paths: FastPaths) -> Runner | None:
    def native() -> Runner:
        runner = NativeRunner(parts, load_library("step"))
        return Trial(parts).passed(runner)

    if parts.cache.dtype != torch.float32:
        return None
    if runner := paths.attempt("native step", native):
        _shed_weights(parts.model)
    return runner


def _shed_weights(model: Any) -> None:
    """The native step has its own copy of all but the embedding table."""
    decoder = model.get_decoder()
    del decoder.layers, model.lm_head
    table = decoder.embed_tokens.weight
    if torch.equal(narrow := table.bfloat16(), table):
        table.data = narrow


def _on_gpu(parts: Parts, paths: FastPaths, most_sequences: int) -> Runner | None:
    trial = cache(lambda: Trial(parts))

    def fused() -> Runner:
        from triptych.engine.fast.gpu.fused import FusedRunner  # Triton comes only with CUDA

        return trial().passed(FusedRunner(parts))

    def graphs(step: Runner) -> Runner:
        return trial().passed(GraphRunner(step, parts, most_sequences, Recorder()))

    step = paths.attempt("fused step", fused)
    return step and (paths.attempt("CUDA graphs", lambda: graphs(step)) or step)
