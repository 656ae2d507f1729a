"""An SGLang plugin that registers the KV pool with NIXL as host memory. SGLang assumes a GPU's."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    target = "sglang.srt.disaggregation.nixl.conn.NixlKVManager.__init__"
    HookRegistry.register(target, _in_host_memory, HookType.BEFORE)


def _in_host_memory(manager, args, *rest, **options):
    args.kv_data_mem_kinds = ["DRAM"] * len(args.kv_data_ptrs)
