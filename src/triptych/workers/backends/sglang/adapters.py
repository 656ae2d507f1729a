"""Hands adapters to SGLang, in the one form that it reads rightly."""

import asyncio
import json
import secrets
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from triptych.models.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from triptych.models.weights.lora import LoraAdapter, LowRankUpdate
from triptych.rpc.tasks import BackgroundTasks
from triptych.runner.adapters import scaled_rows
from triptych.settings import EngineSettings
from triptych.workers.backends.sglang.engine import SglangEngine

# SGLang multiplies each group as one, and guesses the shapes of any that an adapter leaves out.
STACKS = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))
PROJECTIONS = [name for stack in STACKS for name in stack]
TURN_SECONDS = 5  # after which a request whose adapter has no slot gets one


def lora_arguments(settings: EngineSettings, is_gpu: bool) -> dict[str, Any]:
    if not settings.enable_lora:
        return {}
    return {
        "enable_lora": True,
        "max_lora_rank": settings.max_lora_rank,
        "max_device_loras": settings.max_loras + 1,  # the base model takes a slot too
        "lora_target_modules": PROJECTIONS,
        "lora_strict_loading": True,
        "lora_drain_wait_threshold": TURN_SECONDS,
    } | ({} if is_gpu else {"lora_backend": "torch_native"})


class SglangAdapters:
    """The engine's copy of each adapter, which lasts as long as the worker holds that adapter."""

    def __init__(
        self,
        engine: SglangEngine,
        skeleton: Any,
        dtype: torch.dtype,
        settings: EngineSettings,
        tasks: BackgroundTasks,
    ) -> None:
        self.names: weakref.WeakKeyDictionary[LoraAdapter, str] = weakref.WeakKeyDictionary()
        self._engine = engine
        in_layers = set(skeleton.get_decoder().layers.modules())
        self._modules = {name: each for name, each in skeleton.named_modules() if each in in_layers}
        self._like = torch.empty(0, dtype=dtype)
        self._settings = settings
        self._tasks = tasks

    async def load(self, adapter: LoraAdapter) -> None:
        if not adapter.language:
            return
        if not self._settings.enable_lora:
            raise ValueError("this SGLang worker was started without --enable-lora")
        name, loop = secrets.token_hex(8), asyncio.get_running_loop()
        with TemporaryDirectory(prefix="triptych-") as folder:
            await asyncio.to_thread(self._save, adapter.language, Path(folder))
            await self._engine.load_adapter(name, folder)
        adapter.language = {}  # or it would be in host memory twice
        self.names[adapter] = name
        weakref.finalize(adapter, self._unload_soon, loop, name).atexit = False

    def _unload_soon(self, loop: asyncio.AbstractEventLoop, name: str) -> None:
        """The last reference may be dropped on any thread."""
        if not loop.is_closed():
            spawn, unload = self._tasks.spawn_isolated, self._engine.unload_adapter
            loop.call_soon_threadsafe(lambda: spawn(unload(name)))

    def _save(self, updates: dict[str, LowRankUpdate], folder: Path) -> None:
        """SGLang has one rank and scale for an adapter, and ignores peft's exceptions to them."""
        rank, most = max(len(each.rows) for each in updates.values()), self._settings.max_lora_rank
        if rank > most:
            raise ValueError(f"its rank is {rank}, which is over {most} (--max-lora-rank)")
        changed = {name.rpartition(".")[2] for name in updates}
        targets = [name for stack in STACKS if changed.intersection(stack) for name in stack]
        tensors: dict[str, Tensor] = {}
        for name, layer in self._modules.items():
            if name.rpartition(".")[2] in targets:
                a, b = self._padded(updates.get(name), layer, rank)
                key = f"base_model.model.model.layers.{name.partition('.layers.')[2]}"
                tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
        save_file(tensors, folder / ADAPTER_WEIGHTS)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))

    def _padded(self, update: LowRankUpdate | None, layer: Any, rank: int) -> tuple[Tensor, Tensor]:
        rows = self._like.new_zeros(rank, layer.in_features + layer.out_features)
        if update:
            rows[: len(update.rows)] = scaled_rows(update, self._like)
        a, b = rows.tensor_split([layer.in_features], dim=1)
        return a.clone(memory_format=torch.contiguous_format), b.T.contiguous()
