"""The options of `sglang.Engine`: from our settings, and then from `--sglang-arg`."""

import json
import os
import tempfile
from collections.abc import Iterable
from typing import Any

from triptych.errors import StartupError

PLAIN_DECODER = "TriptychPlainDecoder"  # the architecture in `models/plain_decoder.py`
FIXED = {
    "disaggregation_transfer_backend": "nixl",
    "disaggregation_decode_enable_radix_cache": False,  # decode's placeholders hold no pixels
    "allow_auto_truncate": False,
    "incremental_streaming_output": False,
    "tokenizer_worker_num": 1,
    "enable_custom_logit_processor": True,
}
# The fingerprint and the gateway's routing depend on these, so they come from our own flags.
FLAGS = {
    "model_path": "--model",
    "tokenizer_path": "--model",
    "revision": "--revision",
    "json_model_override_args": "--model",
    "dtype": "--dtype",
    "device": "--device",
    "base_gpu_id": "--device",
    "host": "--host",
    "disaggregation_bootstrap_port": "--rendezvous-port",
    "disaggregation_mode": "the command",
    "enable_lora": "--enable-lora",
    "lora_paths": "--lora-modules",
    "max_lora_rank": "--max-lora-rank",
}
VARIABLES = {
    "UCX_CUDA_IPC_CACHE": "n",  # as for our own agent
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # see `context_margin`
    # Decode gives up a hand-off after two missed beats.
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2",
    # Prefill's sending threads. A frozen decode blocks one, and each decode that is hashed to it.
    "SGLANG_DISAGGREGATION_QUEUE_SIZE": "61",
    # For our sampler's report of the first token: its log probabilities, or an error.
    "SGLANG_DISAGG_CUSTOMIZED_INFO_MAX_BYTES": "4096",
}


def set_variables(own_host: str, loopback_only: bool, dtype: str) -> None:
    """Set the options that SGLang takes only from the environment."""
    os.environ["SGLANG_HOST_IP"] = own_host  # else it takes the default route's
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = dtype  # else it is bfloat16, whatever the model's
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = f"{__package__}.families"
    os.environ["SGLANG_EXTERNAL_MM_MODEL_ARCH"] = PLAIN_DECODER
    defaults = dict(VARIABLES)
    if loopback_only:
        defaults["GLOO_SOCKET_IFNAME"] = defaults["NCCL_SOCKET_IFNAME"] = "lo"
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
