"""An SGLang plugin that lets several engines share two cores. SGLang assumes cores to spare."""

import time

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    HookRegistry.register(
        "nixl._bindings.nixlAgent.__init__", _sleep_between_events, HookType.BEFORE
    )
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.on_idle", _rest, HookType.AFTER)


def _sleep_between_events(agent, name, config):
    config.pthrDelay = 100_000


def _rest(result, scheduler):
    if not scheduler.is_fully_idle():  # it waits for a hand-off
        time.sleep(0.005)
