"""Stands in for SGLang's CUDA kernels. Those that plain_kernels lacks raise when called."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from plain_kernels import KERNELS

for name, kernel in KERNELS.items():
    setattr(torch.ops.sgl_kernel, name, kernel)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return KERNELS.get(name, missing)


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
