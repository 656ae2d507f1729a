"""What the real SGLang engine needs in order to run without a GPU, and on loopback alone."""

import os
from pathlib import Path

FLAGS = ["--backend=sglang", "--sglang-arg=attention_backend=torch_native"]
NEEDED_MODELS = (
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "glm_ocr",
    "paddleocr_vl",
    "llama",
    "qwen2",
    "qwen3",
)


def python():
    assert "SGLANG_PYTHON" in os.environ, "run these tests with `make test-sglang`"
    return Path(os.environ["SGLANG_PYTHON"])


def environment():
    models = python().parents[1].glob("lib/*/site-packages/sglang/srt/models/*.py")
    unused = [path.stem for path in models if path.stem not in NEEDED_MODELS]
    paths = [str(Path(__file__).with_name("cpu_shims")), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(unused),  # importing them all takes a minute
        "SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "0",  # a CUDA event
        "TRITON_INTERPRET": "0",
        "UCX_TLS": "tcp,self",
        "HOST_IP": "127.0.0.1",
    }
