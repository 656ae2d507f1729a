"""The package, installed outside the checkout."""

import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.pictures import photo
from tests.support.processes import ROOT, install, is_gone, run, triptych_up
from tests.support.reference import reference_for
from triptych import message

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_only_our_own_top_level_names(wheel):
    names = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert len(names) == 7
    assert all(name.startswith("triptych") for name in names)


def test_the_wheel_has_every_file_of_the_web_page(wheel):
    files = (ROOT / "gateway/triptych_gateway/api/http/page").rglob("*.*")
    names = {str(file.relative_to(ROOT / "gateway")) for file in files}
    assert names
    assert names <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_up_and_ask(wheel, tiny, tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a clone")
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    command = install(tmp_path / "env", "--no-deps", package)
    # The dependencies are borrowed. Their folder's own .pth files, which lead to the checkout, are
    # not read.
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    origin = run(
        "-c", "import triptych; print(triptych.__file__)", command=command.with_name("python")
    )
    assert Path(origin.stdout.strip()).is_relative_to(packages)

    photo().save(tmp_path / "photo.png")
    model = tiny("smolvlm" if source == "wheel" else "llava_next")
    topology = "e+p+d" if source == "wheel" else "ep+d"
    with triptych_up(tmp_path, "--model", model, f"--topology={topology}", command=command) as up:
        children = up.wait_until_ready().children()
        assert "doing without" not in up.log.read_text()  # the C files came along
        arguments = ["--gateway", up.address, "--max-tokens=16", "--image=photo.png", "What?"]
        result = run("ask", *arguments, command=command, cwd=tmp_path)
        up.process.send_signal(signal.SIGINT if source == "wheel" else signal.SIGTERM)
        assert up.process.wait(30) == 0
    assert all(map(is_gone, children))
    last_lines = up.log.read_text().splitlines()[-2:]  # nothing comes between, with no OTEL_* set
    assert [line.split()[0] for line in last_lines] == ["Try:", "Stopping."]
    reference = reference_for(model)
    token_ids, _ = reference.generate(reference.inputs([message("user", "What?", [photo()])]), 16)
    text = reference.processor.tokenizer.decode(token_ids, skip_special_tokens=True)
    assert result.stdout.split() == text.split()


def test_the_bare_package_names_the_missing_extra(wheel, tmp_path):
    command = install(tmp_path / "env", wheel)
    assert "--image" in run("ask", "--help", command=command).stdout
    modules = "import triptych_cli.batch.job, triptych.media.sandbox.script"
    assert run("-c", modules, command=command.with_name("python")).stderr == ""
    for name, extra in [("up", "serve"), ("gateway", "gateway"), ("decode", "hf")]:
        assert f'pip install ".[{extra}]"' in run(name, command=command).stderr
