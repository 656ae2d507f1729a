"""`torch.compile` for a server: all of it happens at start, and no request waits for it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch.fx import GraphModule

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DYNAMO_OPTIONS = {
    # Each kind of layer has a few variants, and the warm-up bounds them.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "specialize_float": True,
}
INDUCTOR_OPTIONS = {
    "emulate_precision_casts": True,  # round to 16 bits wherever transformers does
    "deterministic": True,  # or two workers might tune their sums to different orders
    "shape_padding": False,  # it would copy a weight at every step
    "combo_kernels": True,
}
_is_paused = ContextVar("is_paused", default=False)


@contextmanager
def uncompiled() -> Iterator[None]:
    """For a model that has been given hooks, which its compiled code would skip in silence."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


class Compiled(Generic[Arguments, Result]):
    """A function that is compiled, for any sizes, only by the calls inside `warming_up`.

    Any other call that fits none of those variants runs the function as it is written.
    """

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self.plain = self._function = function
        self._is_warming_up = False

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if _is_paused.get():
            return self.plain(*arguments, **options)
        if self._is_warming_up or self._function is self.plain:
            return self._function(*arguments, **options)
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._function(*arguments, **options)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """If the block raises, as a failed check does, the compiled code is never used."""
        shapes: Any = import_module("torch.fx.experimental._config")

        self._function = torch.compile(self.plain, backend=backend, fullgraph=True, dynamic=True)
        self._is_warming_up = True
        try:
            with (
                torch._dynamo.config.patch(DYNAMO_OPTIONS),
                shapes.patch(use_duck_shape=False),  # sizes that are equal now need not stay so
            ):
                yield
        except BaseException:
            self._function = self.plain
            raise
        finally:
            self._is_warming_up = False


def backend(graph: GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    _merge_equal_products(graph)
    return compile_fx(graph, inputs, config_patches=INDUCTOR_OPTIONS)


def _merge_equal_products(module: GraphModule) -> None:
    """Inductor does this only for training. `StackedLinear` counts on it."""
    products: dict[object, torch.fx.Node] = {}
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
        first = products.setdefault((node.args, tuple(node.kwargs.items())), node)
        if first is not node:
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)
    module.recompile()
