"""An SGLang plugin that leaves tensor parallelism to Gloo. SGLang sets up NCCL even on a CPU."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    target = "sglang.srt.distributed.parallel_state.GroupCoordinator.__init__"
    HookRegistry.register(target, _with_gloo_alone, HookType.AROUND)


def _with_gloo_alone(create, *arguments, **options):
    create(*arguments, **options | {"use_pynccl": False, "use_custom_allreduce": False})
