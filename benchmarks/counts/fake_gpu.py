"""An H100 whose tensors have shapes and no values. The host's tensors are real.

The code under test runs as it is, and so does the code that Inductor writes for it. Only the
launches at the bottom are replaced, by a count.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from benchmarks.counts.tally import Tally

CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65_536,
    shared_memory_per_block_optin=227 * 1024,
    total_memory=80 * 2**30,
    warp_size=32,
)
INDUCTOR_OPTIONS = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    "joint_graph_constant_folding": False,  # it computes on the device, and only saves launches
}
# What a wait for the device gives. A check at start so finds no error.
ANSWERS = {"_local_scalar_dense": 0, "item": 0, "equal": True, "is_nonzero": True}


class FakeGpu(FakeTensorMode):
    """The mode in which operations on the GPU are counted in `tally`."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.tally = Tally()
        self._is_inside_an_operation = False

    @property
    def avoid_device_init(self) -> bool:
        return True

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if self._is_inside_an_operation or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        leaves = tree_leaves((args, kwargs))
        if not any(isinstance(each, FakeTensor) or _names_a_gpu(each) for each in leaves):
            return func(*args, **kwargs)
        if name in ANSWERS:
            self.tally.waits += 1
            return ANSWERS[name]
        if func.namespace == "triptych":
            with self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs)
        if func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        self._is_inside_an_operation = True
        try:
            result = super().dispatch(func, types, args, kwargs)
        finally:
            self._is_inside_an_operation = False
        self.tally.add_operation(func, args, kwargs, result)
        return result


def _names_a_gpu(argument: object) -> bool:
    return isinstance(argument, torch.device) and argument.type == "cuda"


def move_weights(model: Any, dtype: torch.dtype) -> None:
    """Call it inside `fake_gpu`."""
    for module in model.modules():
        for name, each in module.named_parameters(recurse=False):
            fake = torch.empty(each.shape, dtype=dtype, device=CUDA)
            setattr(module, name, torch.nn.Parameter(fake, requires_grad=False))
        for name, each in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(each.shape, dtype=each.dtype, device=CUDA))


@contextmanager
def fake_gpu() -> Iterator[FakeGpu]:
    """torch remembers what it is told here of the GPU, so use a process of its own."""
    gpu = FakeGpu()
    with ExitStack() as stack:
        cache = stack.enter_context(TemporaryDirectory())  # real workers must not find this code
        stack.enter_context(patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache))
        for name, replacement in (_driver() | _launchers(gpu)).items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(torch._inductor.config.patch(INDUCTOR_OPTIONS))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # of the missing GPU
        stack.enter_context(gpu)
        yield gpu


def _driver() -> dict[str, Any]:
    def returning(value: object) -> Any:
        return lambda *arguments, **options: value

    triton_driver = SimpleNamespace(get_current_target=returning(GPUTarget("cuda", 90, 32)))
    interface = "torch._dynamo.device_interface.CudaInterface"
    return {
        "torch.cuda._lazy_init": returning(None),
        "torch.cuda.get_device_properties": returning(H100),
        "torch.cuda.get_device_capability": returning((H100.major, H100.minor)),
        "torch.cuda.current_device": returning(0),
        "torch.cuda.set_device": returning(None),
        "torch.cuda._DeviceGuard": returning(nullcontext()),
        "torch.cuda.device": returning(nullcontext()),
        "torch._C._cuda_getCurrentRawStream": returning(0),
        f"{interface}.Worker.get_device_properties": returning(H100),
        f"{interface}.get_device_properties": returning(H100),
        f"{interface}.is_bf16_supported": returning(True),
        "torch._inductor.scheduler.has_triton": returning(True),
        "torch.nn.functional.scaled_dot_product_attention": _attention,
        "triton.runtime.driver.DriverConfig.active": triton_driver,
        "triptych.runner.gpu.selection.GraphRecorder": returning(lambda work: work),
    }


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Any:
    """The kernel that an H100 would be given. Without a driver, torch would choose plain sums."""
    if attn_mask is None:
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]
    return torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, False
    )[0]


def _launchers(gpu: FakeGpu) -> dict[str, Any]:
    def pin(tensor: Tensor) -> Tensor:
        return gpu.tally.pinned(tensor)

    def generated(compiler: object, name: str, *source: object, **options: object) -> Any:
        return SimpleNamespace(
            run=lambda *arguments, **options: gpu.tally.add_kernel(name, arguments, {})
        )

    def written(kernel: Any, grid: object) -> Any:
        return lambda *arguments, **options: gpu.tally.add_kernel("", arguments, options)

    guards = "torch._C._dynamo.guards"
    return {
        "torch.Tensor.pin_memory": pin,
        "torch._inductor.async_compile.AsyncCompile.triton": generated,
        "triton.runtime.jit.KernelInterface.__getitem__": written,
        f"{guards}._empty_strided_cuda": lambda size, stride, dtype: torch.empty_strided(
            size, stride, dtype=dtype, device=CUDA
        ),
        f"{guards}._reinterpret_tensor": lambda tensor, size, stride, offset=0: tensor.as_strided(
            size, stride, tensor.storage_offset() + offset
        ),
    }
