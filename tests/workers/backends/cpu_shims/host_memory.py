"""An SGLang plugin that registers its pools with NIXL as host memory. SGLang assumes a GPU's."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    target = "sglang.srt.disaggregation.nixl.conn.NixlKVManager.__init__"
    HookRegistry.register(target, _in_host_memory, HookType.BEFORE)
    for method in ("register_memory", "get_xfer_descs"):  # for the recurrent states
        HookRegistry.register(f"nixl._api.nixl_agent.{method}", _as_host_memory, HookType.AROUND)


def _in_host_memory(manager, args, *rest, **options):
    args.kv_data_mem_kinds = ["DRAM"] * len(args.kv_data_ptrs)


def _as_host_memory(method, agent, addresses, kind=None, *rest, **options):
    return method(agent, addresses, "DRAM" if kind == "VRAM" else kind, *rest, **options)
