"""Says which extra to install, before an import fails less helpfully."""

import sys
from importlib.util import find_spec

from triptych.errors import StartupError

SERVICE = [
    "cachetools",
    "opentelemetry",
    "prometheus_client",
    "grpc_health",
    "grpc_reflection",
    "httpx2",
    "jinja2",
    "jsonschema",
    "llguidance",
    "num2words",
    "PIL",
    "referencing",
    "transformers",
]
WORKER = [*SERVICE, "nixl", "psutil", "torch", "torchvision"]
GATEWAY = [*SERVICE, "pillow_heif", "fastapi", "uvicorn"]
HF = [*WORKER, "pillow_heif"]
MODULES = {
    "service": SERVICE,
    "gateway": GATEWAY,
    "hf": HF,
    "sglang": ["sglang", *WORKER],
    "serve": [*GATEWAY, *HF],
    "docling": ["docling_core"],
}


def require(extra: str, own_environment: bool = False) -> None:
    """Raise `StartupError`, with the command to run, unless the extra's modules are installed."""
    modules = [name for name in MODULES[extra] if name not in sys.modules]  # torch may be hidden
    missing = next((module for module in modules if not find_spec(module)), None)
    if missing:
        where = ", in an environment of its own" if own_environment else ""
        raise StartupError(
            f"this command needs the `{extra}` extra ({missing} is missing). "
            f'In a clone of Triptych{where}: pip install ".[{extra}]"'
        )
