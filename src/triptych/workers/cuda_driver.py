"""What this host's NVIDIA driver offers, and whether that is enough for torch."""

from ctypes import CDLL, byref, c_int

# The first driver release for each major version of CUDA. It runs that version's later minors too.
FIRST_DRIVER = {12: 525, 13: 580}


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None if the driver's library is not found."""
    try:
        library = CDLL("libcuda.so.1")
    except OSError:
        return None
    version = c_int()
    if library.cuDriverGetVersion(byref(version)):  # the toolkit's stub gives an error
        return None
    return version.value // 1000, version.value % 1000 // 10


def count_gpus() -> int:
    """Those that this process may use. It opens no context."""
    try:
        library = CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = c_int()
    return 0 if library.cuInit(0) or library.cuDeviceGetCount(byref(count)) else count.value


def old_driver_problem() -> str | None:
    """What is wrong and what to do about it, if the driver is too old for this torch.

    torch itself is of little help then: it counts the GPUs, and fails at the first use of one.
    """
    import torch  # not at the top, since `up` asks about the driver and has no torch

    supported = driver_cuda_version()
    if not supported or not torch.version.cuda:
        return None
    (major, minor), needed = supported, int(torch.version.cuda.split(".")[0])
    if major >= needed:
        return None
    release = f" to release {FIRST_DRIVER[needed]} or later" if needed in FIRST_DRIVER else ""
    other_build = f", or use the CUDA {major} build of the HF back end (docs/guides/deployment.md)"
    return (
        f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, but torch is built for "
        f"CUDA {torch.version.cuda}. Upgrade the driver{release}"
        f"{other_build if major in FIRST_DRIVER else ''}"
    )
