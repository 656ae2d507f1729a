"""Stands in for SGLang's CUDA kernels. Every name imports, and raises if it is ever called."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

# SGLang reads these at import. Its plain torch paths call none of them.
for operator in (
    "fused_input_proj_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_mul_cpu",
):
    torch.library.define(f"sgl_kernel::{operator}", "(Tensor x) -> Tensor")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return missing


class Submodules:
    def find_spec(self, name, path, target=None):
        if name == "sgl_kernel.scalar_type":
            raise ImportError(name)  # SGLang has a stand-in of its own for this one
        return ModuleSpec(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def create_module(self, spec):
        module = ModuleType(spec.name)
        module.__getattr__ = __getattr__
        return module

    def exec_module(self, module):
        pass


sys.meta_path.append(Submodules())
