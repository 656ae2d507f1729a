import gc
import io
import os
import subprocess
import sys
import tarfile
from functools import cache
from types import SimpleNamespace

import pytest

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # tests fork only to run other programs
if "TEST_DEVICE" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"
pytest.register_assert_rewrite("tests.support")

LAST_RELEASE = "488528c"
SYSTEM_FIXTURES = {"smolvlm", "browser_page", "released"}  # a test that uses one is a system test


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """As in a service, the garbage collector is spared the objects of torch and transformers."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture run in one process."""
    for item in items:
        if SYSTEM_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.system)
        group = "smolvlm" if "smolvlm" in item.fixturenames else item.module.__name__
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def secrets_folder(tmp_path_factory):
    """What services make up stays out of the developer's home."""
    os.environ["TRIPTYCH_SECRETS_FOLDER"] = str(tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a family's tiny checkpoint."""
    from tests.support.checkpoints import build

    @cache
    def folder(family, seed=0):
        return build(family, tmp_path_factory.mktemp(family), seed)

    return folder


@pytest.fixture(scope="session")
async def shared_stack(tiny):
    from tests.support.stack import running_stack

    async with running_stack(tiny("qwen2_5_vl")) as stack:
        yield stack


@pytest.fixture
async def stack(shared_stack):
    """A tiny Qwen2.5-VL. Whatever a test does to it must leave nothing held."""
    await shared_stack.clear_caches()
    yield shared_stack
    await shared_stack.assert_nothing_held()


@pytest.fixture
async def sdk(stack):
    import openai

    async with openai.AsyncOpenAI(base_url=f"{stack.gateway.url}/v1", api_key="none") as client:
        yield client


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment in which `python -m triptych_cli` is that of the last release."""
    from tests.support.processes import ROOT

    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    packages = [folder / "src", folder / "gateway", folder / "cli", *folder.glob("services/*")]
    return {"PYTHONPATH": os.pathsep.join(map(str, packages))}


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """An authority, a certificate from it with its key, and a stranger's with the key inside."""
    import trustme

    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    ours = authority.issue_cert("triptych.test", "127.0.0.1")
    contents = {
        "ca": authority.cert_pem,
        "cert": ours.cert_chain_pems[0],
        "key": ours.private_key_pem,
        "stranger": trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem,
    }
    for name, content in contents.items():
        content.write_to_path(folder / name)
    return SimpleNamespace(**{name: folder / name for name in contents})


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    """`triptych up` with the real default model, exporting its spans to a file."""
    from tests.support.processes import ROOT, triptych_up

    folder = tmp_path_factory.mktemp("up")
    command = [
        sys.executable,
        "-m",
        "tests.support.otlp",
        "http",
        "127.0.0.1",
        "0",
        folder / "spans",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as receiver:
        try:
            tracing = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{int(receiver.stdout.readline())}",
                "OTEL_BSP_SCHEDULE_DELAY": "200",
            }
            with triptych_up(folder, "--log-level=info", **tracing) as up:
                up.spans = folder / "spans"
                yield up.wait_until_ready()
        finally:
            receiver.terminate()
