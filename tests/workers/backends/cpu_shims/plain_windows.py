"""An SGLang plugin that lets its plain attention serve Gemma, which otherwise needs a GPU or AMX.

That attention writes a windowed layer's keys at their slots in the window's pool, but would read
them by their slots in the full one.
"""

from types import SimpleNamespace
from unittest.mock import patch

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    allowed = "sglang.srt.arg_groups.model_hook.gemma4_attention_backends"
    HookRegistry.register(allowed, lambda: ("torch_native",), HookType.REPLACE)
    attention = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
    for method in ("forward_extend", "forward_decode"):
        HookRegistry.register(f"{attention}.{method}", _by_window_slots, HookType.AROUND)


def _by_window_slots(attend, backend, q, k, v, layer, *arguments, **options):
    pool = backend.req_to_token_pool
    if backend.use_sliding_window_kv_pool and layer.sliding_window_size > -1:
        slots = backend.token_to_kv_pool.translate_loc_from_full_to_swa(pool.req_to_token)
        pool = SimpleNamespace(req_to_token=slots)
    with patch.object(backend, "req_to_token_pool", pool):
        return attend(backend, q, k, v, layer, *arguments, **options)
