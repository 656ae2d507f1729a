"""The checks that run before SGLang does, and so need none."""

import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support.processes import run
from triptych.errors import StartupError
from triptych.models.checkpoint import Checkpoint
from triptych.models.halves import load_skeleton
from triptych.settings import DecodeSettings
from triptych.workers.backends.sglang.arguments import parse_arguments
from triptych.workers.backends.sglang.support import check_runs_on_sglang, check_weights_are_whole
from triptych_cli.flags import as_text


def test_arguments_survive_their_variable(monkeypatch):
    texts = ("tp-size=2", "--quantization=fp8", "cuda_graph_bs=[1, 2]", "disable_cuda_graph=True")
    monkeypatch.setenv("TRIPTYCH_SGLANG_ARG", as_text(texts))
    assert parse_arguments(DecodeSettings().sglang_arg) == {
        "tp_size": 2,
        "quantization": "fp8",
        "cuda_graph_bs": [1, 2],
        "disable_cuda_graph": True,
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tp_size", "name=value"),
        ("dtype=half", "--dtype"),
        ("speculative_algorithm=EAGLE", "needs"),
    ],
)
def test_bad_arguments(text, cause):
    with pytest.raises(StartupError, match=cause):
        parse_arguments([text])


def test_the_native_sampler_allows_speculation():
    assert parse_arguments(["speculative_algorithm=EAGLE"], "native")


@pytest.mark.parametrize("family", ["smolvlm", "llava", "llava_next"])
def test_other_families_are_refused(tiny, family):
    with pytest.raises(StartupError, match="Use --backend hf"):
        check_runs_on_sglang(Checkpoint(tiny(family)))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_missing_weight_is_found(tiny, tmp_path, family):
    whole = Checkpoint(tiny(family))
    check_weights_are_whole(whole, load_skeleton(whole))
    file = Path(shutil.copytree(tiny(family), tmp_path / "model")) / "model.safetensors"
    weights = load_file(file)
    save_file({key: weights[key] for key in weights if "layers.1.input_" not in key}, file)
    with pytest.raises(StartupError, match="lacks 64 of"):
        check_weights_are_whole(Checkpoint(str(file.parent)), load_skeleton(whole))


def test_the_commands_say_what_is_missing(tiny):
    assert 'pip install ".[sglang]"' in run("decode", "--backend=sglang").stderr
    assert "--sglang-python" in run("up", "--backend=sglang").stderr
    assert "e+pd" in run("up", "--backend=sglang", "--topology=epd").stderr
    flags = ["--backend=sglang", f"--sglang-python={sys.executable}", f"--model={tiny('llava')}"]
    assert "Use --backend hf" in run("up", *flags).stderr
