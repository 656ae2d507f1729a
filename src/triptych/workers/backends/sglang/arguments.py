"""The options of `sglang.Engine`: from our settings, and then from `--sglang-arg`."""

import json
import os
import tempfile
from collections.abc import Iterable
from typing import Any

from triptych.errors import StartupError

# Our sampler reads each token before it chooses the next, so steps can neither overlap nor guess.
FIXED = {
    "disaggregation_transfer_backend": "nixl",
    "disaggregation_decode_enable_radix_cache": False,  # decode's placeholders hold no pixels
    "enable_custom_logit_processor": True,
    "disable_overlap_schedule": True,
    "speculative_algorithm": None,
    "allow_auto_truncate": False,
    "incremental_streaming_output": False,
    "tokenizer_worker_num": 1,
}
# The fingerprint and the gateway's routing depend on these, so they come from our own flags.
FLAGS = {
    "model_path": "--model",
    "tokenizer_path": "--model",
    "json_model_override_args": "--model",
    "dtype": "--dtype",
    "device": "--device",
    "base_gpu_id": "--device",
    "host": "--host",
    "disaggregation_bootstrap_port": "--rendezvous-port",
    "disaggregation_mode": "the command",
}
VARIABLES = {
    # Decode gives up a hand-off after two missed beats.
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2",
    # Prefill's sending threads. A frozen decode blocks one, and each decode that is hashed to it.
    "SGLANG_DISAGGREGATION_QUEUE_SIZE": "61",
}


def set_variables(own_host: str, loopback_only: bool) -> None:
    """Set the options that SGLang takes only from the environment."""
    os.environ["SGLANG_HOST_IP"] = own_host  # else it takes the default route's
    defaults = dict(VARIABLES)
    if loopback_only:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
        # torch's default store would listen on every interface.
        store = f"file://{tempfile.mkdtemp(prefix='triptych-')}/store"
        defaults["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = store
    os.environ.update(defaults | os.environ)


def parse_arguments(texts: Iterable[str]) -> dict[str, Any]:
    """Read each `name=value` of --sglang-arg. A value is JSON where it can be, or else text."""
    arguments = {}
    for text in texts:
        name, equals, value = text.partition("=")
        name = name.strip().lstrip("-").replace("-", "_")
        if not equals or not name.isidentifier():
            raise StartupError(f"--sglang-arg takes name=value, not {text!r}")
        arguments[name] = _value(value)
        if name in FLAGS:
            raise StartupError(f"--sglang-arg cannot set {name}; {FLAGS[name]} does")
        if name in FIXED and arguments[name] != FIXED[name]:
            raise StartupError(f"--sglang-arg cannot set {name}; Triptych needs {FIXED[name]}")
    return arguments


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
