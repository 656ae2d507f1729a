"""Names the hardware under a worker, so that workers which share it can be told."""

import os
from pathlib import Path

import torch

from triptych.models.digests import digest_text

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # the same in all of a host's containers


def device_id(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    return digest_text(f"{BOOT_ID.read_text()} {sorted(os.sched_getaffinity(0))}")
