"""`triptych batch`, against a stack in this process."""

import asyncio
import fcntl
import io
import json
import os
import random
import re
import shutil
import socket
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
from PIL import Image, ImageCms
from typer.testing import CliRunner

from tests.support.checkpoints import twin_of
from tests.support.documents import endless_pdf, file_part, slow_pdf, stream, text_pdf
from tests.support.pictures import data_url, photo, saved
from tests.support.processes import TRIPTYCH, by_module
from tests.support.readers import render_page
from tests.support.stack import WORKERS, eventually, running_stack, serve
from triptych import v1 as pb
from triptych.errors import TriptychError
from triptych.media.image.decoding import load_image
from triptych.rpc.addresses import free_port
from triptych.settings import Limits
from triptych_cli.batch import job, plan, sender
from triptych_cli.batch.sources import folder as folder_module
from triptych_cli.batch.sources.pages import cut_page
from triptych_cli.batch.upload import Upload
from triptych_cli.main import app
from triptych_gateway.request.recovery.retries import Recovery
from triptych_gateway.request.stats import RequestStats

CAT, CUP = photo("chelsea", (56, 56)), photo("coffee", (56, 56))
ASK = ["--prompt=What?", "--max-tokens=6"]
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "cup"]}},
    "required": ["kind"],
    "additionalProperties": False,
}


def noise(seed):
    return Image.frombytes("RGB", (56, 56), random.Random(seed).randbytes(3 * 56 * 56))


def two_page_tiff():
    """Of copies, since Pillow keeps on an image the options of the format that last saved it."""
    return saved(CAT.copy(), "TIFF", save_all=True, append_images=[CUP.copy()])


def results_in(path):
    """By custom_id. Every line must be whole, and no id may come twice."""
    content = path.read_text() if path.exists() else ""
    lines = [json.loads(line) for line in content.splitlines()]
    assert content.endswith("\n") or not content
    by_id = {line["custom_id"] or line["error"]["message"]: line for line in lines}
    assert len(by_id) == len({line["id"] for line in lines}) == len(lines)
    return by_id


def text_of(result):
    assert (result["error"], result["response"]["status_code"]) == (None, 200), result
    return result["response"]["body"]["choices"][0]["message"]["content"]


def request_line(custom_id, content="Hi", **body):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4} | body
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(line, ensure_ascii=False)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    CAT.save(tmp_path / "in/cat.png")
    return tmp_path / "in"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(stack, output):
    """Runs the command on a thread, which spares a process's start."""

    async def invoke(source, *flags, gateway=stack.gateway.server.address, output=output):
        arguments = ["batch", source, "-o", output, "--gateway", gateway, *flags]
        result = await asyncio.to_thread(
            CliRunner().invoke,
            app,
            list(map(str, arguments)),
            env={"COLUMNS": "300"},
        )
        said = result.stderr
        if result.exception and not isinstance(result.exception, SystemExit):
            said += repr(result.exception)
        return SimpleNamespace(status=result.exit_code, said=said)

    return invoke


@pytest.fixture
def answer_to(stack):
    async def ask(part, **options):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        body = {"messages": messages, "max_tokens": 6, "temperature": 0} | options
        response = await stack.http.post("/v1/chat/completions", json=body)
        return response.json()["choices"][0]["message"]["content"]

    return ask


@asynccontextmanager
async def another_gateway(stack, **options):
    addresses = {f"{role}_addresses": [getattr(stack, role).server.address] for role in WORKERS}
    async with serve("gateway", stack.model, **addresses, **options) as gateway:
        yield gateway


def test_a_file_is_a_pdf_only_if_the_gateway_would_say_so():
    picture = saved(CAT, "JPEG", comment=b"%PDF-1.7")
    late_header = b" " * 1024 + text_pdf("one")
    heads = [file[: folder_module.HEAD_BYTES] for file in (picture, late_header)]
    assert [folder_module._kind_of("scan", head) for head in heads] == ["image", "document"]


async def test_a_folder_of_every_kind_of_file(batch, folder, answer_to):
    pdf, tiff = text_pdf("one", "two"), two_page_tiff()
    (folder / "sub").mkdir()
    good = {"a.pdf": pdf, "sub/scan": tiff, "two\nlines\x1b[2J.png": saved(CUP)}
    bad = {"cut\x1b[2J.pdf": pdf[:200], "notes.txt": b"words", "empty.png": b""}
    junk = dict.fromkeys([".DS_Store", "Thumbs.db", "sub/._scan", "~$a.docx"], b"junk")
    for name, content in (good | bad | junk).items():
        (folder / name).write_bytes(content)
    (folder / os.fsdecode(b"caf\xe9.png")).write_bytes(saved(CUP))
    (folder / "sub/loop").symlink_to(folder)
    (folder / "above").symlink_to("..")
    (folder / "itself").symlink_to("itself")
    os.mkfifo(folder / "pipe")
    output = folder / "out.jsonl"

    run = await batch(folder, *ASK, output=output)
    results = results_in(output)
    good |= {"cat.png": saved(CAT), "caf\\xe9.png": saved(CUP)}
    assert set(results) == {*good, *bad, "itself", "pipe"}
    for name, content in good.items():
        assert text_of(results[name]) == await answer_to(file_part(content))
    assert len({text_of(results[name]) for name in good}) > 2
    assert results["notes.txt"]["response"]["status_code"] == 400
    assert "Not a regular file" in results["pipe"]["error"]["message"]
    assert run.status == 3
    assert "cut\\x1b[2J.pdf: document 1: the PDF is truncated" in run.said
    assert "5 answered and 5 failed, of 10" in run.said

    again = await batch(folder, *ASK, output=output)
    assert (again.status, results_in(output)) == (3, results)


async def test_a_link_that_leads_out_is_skipped_and_named(batch, folder, output, tmp_path):
    (tmp_path / "private").mkdir()
    CUP.save(tmp_path / "private/cup.png")
    for name, target in {"in.png": "cat.png", "out.png": "../private/cup.png"}.items():
        (folder / name).symlink_to(target)
    (folder / "more").symlink_to(tmp_path / "private")

    run = await batch(folder, *ASK)
    assert (run.status, set(results_in(output))) == (0, {"cat.png", "in.png"})
    assert all(f"{name}: skipped" in run.said for name in ("out.png", "more"))
    await batch(folder, *ASK, "--follow-links")
    assert set(results_in(output)) == {"cat.png", "in.png", "out.png", "more/cup.png"}


async def test_the_flags_reach_the_request(batch, folder, output, answer_to):
    photo(size=(300, 300)).save(folder / "large.png")
    (folder / "a.pdf").write_bytes(pdf := text_pdf("one", "two"))
    options = {"temperature": 1.5, "seed": 7, "mm_processor_kwargs": {"max_pixels": 3136}}
    flags = ["--temperature=1.5", "--seed=7", '--mm-processor-kwargs={"max_pixels": 3136}']
    run = await batch(folder, *ASK, *flags, "--pages=2", "--no-skip-special-tokens")
    assert run.status == 0, run.said
    results, options = results_in(output), options | {"skip_special_tokens": False}
    assert text_of(results["a.pdf"]) == await answer_to(file_part(pdf, pages="2"), **options)
    large = file_part((folder / "large.png").read_bytes())
    assert text_of(results["large.png"]) == await answer_to(large, **options)


async def test_a_cut_answer_is_a_failure_until_the_limit_is_raised(batch, folder, output):
    schema = folder / "schema.json"
    schema.write_text(json.dumps(SCHEMA, indent=1), encoding="utf-8-sig", newline="\r\n")
    run = await batch(folder, "--schema", schema, "--max-tokens=3")
    [result] = results_in(output).values()
    assert (run.status, result["response"], result["error"]["code"]) == (3, None, "answer_cut")

    assert (await batch(folder, "--schema", schema, "--max-tokens=40")).status == 0
    whole = output.read_bytes()
    assert json.loads(text_of(results_in(output)["cat.png"]))["kind"] in ("cat", "cup")
    schema.write_text(json.dumps(SCHEMA))
    assert (await batch(folder, "--schema", schema, "--max-tokens=50")).status == 0
    assert output.read_bytes() == whole


async def test_each_page_gets_its_own_answer(batch, folder, output, answer_to, monkeypatch):
    """The large files are cut up, so that no request carries one whole."""
    padding = stream(random.Random(0).randbytes(2**20))
    files = {
        "small.pdf": text_pdf("one", "two"),
        "large.pdf": text_pdf("three", "four", more=[padding]),
        "large.tif": two_page_tiff() + bytes(2**20),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / "cut.pdf").write_bytes(files["small.pdf"][:300])
    sizes, chunks = [], Upload.chunks
    monkeypatch.setattr(Upload, "chunks", lambda self: sizes.append(self.size) or chunks(self))

    run = await batch(folder, *ASK, "--per-page")
    results = results_in(output)
    assert (run.status, len(results), len(sizes)) == (3, 8, 7), run.said
    assert max(sizes) < 20_000
    assert text_of(results["cat.png"])
    assert "truncated" in results["cut.pdf"]["error"]["message"]
    for name, content in files.items():
        for page in "12":
            expected = await answer_to(file_part(content, pages=page))
            assert text_of(results[f"{name}#page={page}"]) == expected

    (folder / "small.pdf").write_bytes(text_pdf("five"))
    await batch(folder, *ASK, "--per-page")
    later = results_in(output)
    assert set(results) - set(later) == {"small.pdf#page=2"}
    assert [name for name in later if later[name] != results[name]] == ["small.pdf#page=1"]


def test_a_page_that_would_look_different_alone_is_not_cut_out(tmp_path):
    """Its layer is hidden by the file's catalogue, which a page does not take along."""
    layer = stream(b"0 0 30 30 re f", b"/Subtype /Form /BBox [0 0 60 40] /OC 5 0 R")
    more = [b"<< /Type /OCG /Name (a) >>", layer, stream(bytes(9000))]
    page = b"/Resources << /XObject << /X 6 0 R >> >>"
    hidden = b"/OCProperties << /OCGs [5 0 R] /D << /OFF [5 0 R] >> >>"
    for catalogue, can_be_cut in [(b"", True), (hidden, False)]:
        pdf = text_pdf(") Tj ET /X Do BT (", catalogue=catalogue, page=page, more=more)
        (tmp_path / "a.pdf").write_bytes(pdf)
        assert bool(cut_page(str(tmp_path / "a.pdf"), 1)) == can_be_cut


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_a_page_cut_from_a_tiff_has_the_same_pixels(tmp_path, mode):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    first, second = (photo(name).convert(mode) for name in ("chelsea", "coffee"))
    options = {"icc_profile": profile, "tiffinfo": {274: 6}}  # on its side
    tiff = saved(first, "TIFF", save_all=True, append_images=[second], **options) + bytes(9000)
    (tmp_path / "a.tif").write_bytes(tiff)
    page = cut_page(str(tmp_path / "a.tif"), 2)
    assert profile == Image.open(io.BytesIO(page)).info["icc_profile"]
    assert load_image(page, Limits()).tobytes() == load_image(tiff, Limits(), 2).tobytes()


async def test_a_pdf_that_hangs_its_reader_fails_alone(stack, batch, folder, output, monkeypatch):
    monkeypatch.setattr(folder_module, "READER_SECONDS", 1)
    monkeypatch.setattr(folder_module, "SMALL_DOCUMENT_BYTES", 0)
    (folder / "endless.pdf").write_bytes(endless_pdf())
    async with another_gateway(stack, max_image_pixels=56 * 56) as gateway:  # it refuses at once
        run = await batch(folder, *ASK, "--per-page", gateway=gateway.url)
    results = results_in(output)
    assert (run.status, bool(text_of(results["cat.png"]))) == (3, True)
    assert "--max-image-pixels" in results["endless.pdf#page=1"]["error"]["message"]


@pytest.mark.system
async def test_slow_documents_that_share_the_cores_are_all_answered(stack, batch, folder, output):
    """Each takes a third of the limit, and on two cores they take longer than that together."""
    started = time.process_time()
    render_page(slow_pdf(400), 1, 144)
    limits = {"media_timeout_seconds": 3 * (time.process_time() - started), "max_image_tokens": 16}
    for number in range(16):
        (folder / f"{number}.pdf").write_bytes(slow_pdf(400, number))
    others = {role: getattr(stack, role) for role in ("prefill", "decode")}
    async with running_stack(stack.model, others, **limits) as own:
        run = await batch(folder, *ASK, gateway=own.gateway.url)
    assert (run.status, len([text_of(each) for each in results_in(output).values()])) == (0, 17)


async def test_a_gateway_that_drains_fails_nothing(stack, batch, folder, output):
    for seed in range(40):
        noise(seed).save(folder / f"{seed}.png")
    ports = {"http_port": free_port("127.0.0.1"), "grpc_port": free_port("127.0.0.1")}
    options = {"drain_seconds": 60, "refuse_while_draining": True, **ports}
    held, may_stop = AsyncExitStack(), asyncio.Event()
    old = await held.enter_async_context(another_gateway(stack, **options))
    drain = old.server.drain
    old.server.drain = lambda is_busy: drain(lambda: not may_stop.is_set())  # as for a long answer
    running = asyncio.create_task(batch(folder, *ASK, "--max-concurrency=2", gateway=old.url))
    await eventually(lambda: output.exists() and output.stat().st_size)
    stopping = asyncio.create_task(held.aclose())
    await asyncio.sleep(4)  # longer than all of a request's attempts take
    status = (await stack.http.get(f"{old.url}/status")).json()
    may_stop.set()
    assert (status["ready"], status["problem"]) == (False, "the gateway is draining")
    assert not running.done()
    await stopping
    async with another_gateway(stack, **options):
        run = await running
    assert (run.status, len([text_of(each) for each in results_in(output).values()])) == (0, 41)


async def test_a_full_temporary_folder_is_named(batch, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(plan, "SCHEMA", f"{plan.SCHEMA} PRAGMA max_page_count = 1;")
    for number in range(200):
        (folder / f"{number}.png").touch()
    run = await batch(folder, *ASK)
    assert f"cannot write to the temporary folder {tmp_path} (TMPDIR)" in run.said
    assert "disk is full" in run.said


async def test_a_batch_file(stack, batch, tmp_path, output):
    image = {"type": "image_url", "image_url": {"url": data_url(CAT)}}
    long_number = '{"enum": [0.12345678901234567890123]}'
    lines = [
        request_line("猫", [image, {"type": "text", "text": "猫\u2028?"}], temperature=0),
        "",
        "{not json",
        request_line("猫"),
        request_line("model", model="gpt-4o"),
        request_line("stream", stream=True),
        request_line("refused", temperature=-1),
        request_line("cut", response_format={"type": "json_object"}, max_tokens=1),
        request_line("exact", guided_json="S").replace('"S"', long_number),
        "[]",
        "  ",
        '{"body": {"input": "Hi", "max_output_tokens": 16}, '
        '"url": "/v1/responses", "custom_id": "r"}',
    ]
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    run = await batch(source)
    results = results_in(output)
    assert (run.status, len(results)) == (3, 10), run.said
    direct = await stack.http.post("/v1/chat/completions", json=json.loads(lines[0])["body"])
    assert text_of(results["猫"]) == direct.json()["choices"][0]["message"]["content"]
    assert results["r"]["response"]["body"]["object"] == "response"
    assert results["cut"]["error"]["code"] == "answer_cut"
    assert results["refused"]["response"]["status_code"] == 400
    for cause in [
        "line 3: it is not JSON",
        "line 4: its custom_id '猫' is already that of line 1",
        "line 5: model 'gpt-4o' is not served",
        "line 6: a batch cannot stream",
        "0.12345678901234567890123",
        "line 10: it must be a JSON object",
    ]:
        assert cause in run.said

    source.write_text(f"{lines[0]}\n{request_line('refused')}\n")
    run = await batch(source)
    later = results_in(output)
    assert (run.status, set(later), later["猫"]) == (0, {"猫", "refused", "r"}, results["猫"])


async def test_a_killed_run_is_carried_on(stack, batch, folder, output, answer_to):
    for number in range(16):
        noise(number).save(folder / f"{number}.png")
    command = [TRIPTYCH, "batch", folder, "-o", output, "--gateway", stack.gateway.url, *ASK]
    with subprocess.Popen([*command, "--max-concurrency=2"]) as process:  # noqa: ASYNC220
        await eventually(lambda: output.exists() and output.read_bytes().count(b"\n") >= 3, 60)
        process.kill()
    *whole, last = output.read_bytes().splitlines(keepends=True)
    assert len(whole) < 16
    output.write_bytes(b"".join(whole) + last[:-40])  # as if it had died in mid-write

    assert (await batch(folder, *ASK)).status == 0
    results = results_in(output)
    assert output.read_bytes().startswith(b"".join(whole))
    assert set(results) == {path.name for path in folder.iterdir()}
    torn = json.loads(last)["custom_id"]
    assert text_of(results[torn]) == await answer_to(file_part((folder / torn).read_bytes()))


@pytest.mark.parametrize("kept_bytes", [5, 60, -1])
async def test_a_torn_first_line_is_mended(batch, folder, output, kept_bytes):
    await batch(folder, *ASK)
    output.write_bytes(output.read_bytes()[:kept_bytes])
    assert (await batch(folder, *ASK)).status == 0
    assert list(results_in(output)) == ["cat.png"]


async def test_a_rerun_sends_only_what_has_changed(stack, batch, folder, output, answer_to):
    for name in ("changed.png", "gone.png"):
        CAT.save(folder / name)
    (folder / "a.pdf").write_bytes(text_pdf("one", "two"))
    async with another_gateway(stack, max_pages=1) as gateway:
        assert (await batch(folder, *ASK, gateway=gateway.url)).status == 3
    before = results_in(output)
    CUP.save(folder / "changed.png")
    (folder / "gone.png").unlink()
    assert (await batch(folder, *ASK)).status == 3
    after = results_in(output)
    assert [name for name in before if before[name] != after[name]] == ["changed.png"]
    assert text_of(after["changed.png"]) == await answer_to(file_part(saved(CUP)))
    assert (await batch(folder, *ASK, "--retry-failed")).status == 0


async def test_an_output_that_is_not_this_jobs_is_left_alone(batch, folder, output):
    await batch(folder, *ASK)
    ours = output.read_bytes()
    other_model = ours.replace(ours[17:29], b"0" * 12, 1)
    for content, flags, cause in [
        (ours, ["--prompt=Who?"], "another prompt"),
        (ours, ["--per-page"], "another prompt"),
        (other_model, [], "another model"),
        (ours + b"my notes\n" + ours, [], "line 2 is not one of its results"),
        (b"my notes, with no newline", [], "line 1 is not one of its results"),
    ]:
        output.write_bytes(content)
        run = await batch(folder, *ASK, *flags)
        assert (run.status, cause in run.said, output.read_bytes()) == (1, True, content)
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another `triptych batch` is writing" in (await batch(folder, *ASK)).said


async def test_it_does_not_carry_on_with_a_twin_or_other_defaults(batch, stack, folder, output):
    await batch(folder, *ASK)
    begun = output.read_bytes()
    CUP.save(folder / "cup.png")
    template = output.with_name("template.jinja")
    shutil.copy(f"{stack.model}/chat_template.jinja", template)
    template.write_text("Be brief." + template.read_text())
    twin = twin_of(stack.model, output.with_name("twin"))
    for other, cause in [
        (running_stack(twin, topology="epd"), "another model"),
        (another_gateway(stack, pdf_dpi=72), "other defaults"),
        (another_gateway(stack, chat_template=template), "other defaults"),
    ]:
        async with other as running:
            run = await batch(folder, *ASK, gateway=getattr(running, "gateway", running).url)
        assert (run.status, cause in run.said, output.read_bytes()) == (1, True, begun)


async def test_an_answer_from_other_weights_is_never_recorded(batch, folder, output, monkeypatch):
    """As when a load balancer has two gateways, and the polls meet only one."""
    other = property(lambda stats: pb.ModelIdentity(), lambda stats, model: None)
    monkeypatch.setattr(RequestStats, "model", other, raising=False)
    run = await batch(folder, *ASK)
    assert (run.status, "another model" in run.said, results_in(output)) == (1, True, {})


async def test_an_output_that_the_last_release_began(batch, stack, folder, output, released):
    command = [*by_module(), "batch", folder, "-o", output, "--gateway", stack.gateway.url, *ASK]
    await asyncio.to_thread(subprocess.run, command, env=os.environ | released, check=True)
    begun = output.read_bytes()
    assert "fp_" not in results_in(output)["cat.png"]["id"]
    CUP.save(folder / "cup.png")
    for _ in range(2):
        assert (await batch(folder, *ASK)).status == 0
        assert output.read_bytes().startswith(begun)
        assert set(results_in(output)) == {"cat.png", "cup.png"}


async def test_a_mistake_stops_it_before_any_result(batch, folder, tmp_path, output):
    files = {
        "not.json": b'{"not": {"type": "string"}}',
        "broken.json": b"{\n,}",
        "in.jsonl": request_line("a").encode(),
        "wide.jsonl": f"{request_line('a')}\n{request_line('b')}\n".encode("utf-16"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "empty").mkdir()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        absent = f"127.0.0.1:{closed.getsockname()[1]}"
        for arguments, cause in [
            ([folder, "--schema", tmp_path / "not.json"], "would refuse every file"),
            ([folder, "--schema", tmp_path / "broken.json"], "line 2"),
            ([folder, '--mm-processor-kwargs={"max_patches": 2}'], "max_patches"),
            ([folder, "--max-tokens=99999"], "context"),
            ([folder, "--pages=two"], "must be like"),
            ([folder, "--gateway", absent], "no gateway answers"),
            ([folder, "--gateway", f"http://{absent}"], "no gateway answers"),
            ([folder, "-o", tmp_path / "no/out.jsonl"], "cannot write"),
            ([tmp_path / "empty"], "nothing to send"),
            ([tmp_path / "in.jsonl", "--temperature=0"], "is for a folder"),
            ([tmp_path / "in.jsonl", "-o", tmp_path / "in.jsonl"], "it is the input"),
            ([tmp_path / "wide.jsonl"], "line 1: it is not UTF-8"),
        ]:
            run = await batch(*arguments)
            assert (run.status in (1, 2), cause in run.said) == (True, True), run.said
            assert not output.exists()


async def test_a_key_and_mutual_tls(stack, batch, folder, output, certificates):
    tls = {"tls_cert": certificates.cert, "tls_key": certificates.key}
    flags = [*ASK, "--ca", certificates.ca, "--client-cert", certificates.cert]
    flags += ["--client-key", certificates.key]
    async with another_gateway(stack, api_key="k", tls_client_ca=certificates.ca, **tls) as gateway:
        for address in (gateway.server.address, gateway.url):
            run = await batch(folder, *flags, "--api-key=wrong", gateway=address)
            assert (run.status, "--api-key" in run.said, output.exists()) == (1, True, False)
        run = await batch(folder, *flags, "--api-key=k", gateway=gateway.server.address)
    assert (run.status, list(results_in(output))) == (0, ["cat.png"])


async def test_a_full_stack_slows_it_down_and_fails_nothing(stack, batch, folder, output):
    for number in range(12):
        noise(number).save(folder / f"{number}.png")
    async with another_gateway(stack, max_queued_tokens=1) as gateway:  # one request at a time
        run = await batch(folder, *ASK, gateway=gateway.url)
        metrics = (await stack.http.get(f"{gateway.url}/metrics")).text
    [refusals] = re.findall(r"triptych_requests_total\{.*RESOURCE_EXHAUSTED.*\} (\S+)", metrics)
    assert (run.status, len(results_in(output))) == (0, 13)
    assert 0 < float(refusals) < 3 * 13


async def test_it_rides_out_a_restart_but_not_for_ever(stack, batch, folder, output):
    for number in range(12):
        noise(number).save(folder / f"{number}.png")
    port = free_port("127.0.0.1")

    async def run_until_the_gateway_stops(*flags):
        size = len(results_in(output))
        async with another_gateway(stack, http_port=port) as gateway:
            flags = [*ASK, "--max-concurrency=1", *flags]
            running = asyncio.create_task(batch(folder, *flags, gateway=gateway.url))
            await eventually(lambda: output.exists() and output.read_text().count("\n") > size)
        return running

    stopped = await (await run_until_the_gateway_stops("--wait-seconds=0"))
    assert (stopped.status, "gave up" in stopped.said) == (1, True)
    assert all(map(text_of, results_in(output).values()))

    running = await run_until_the_gateway_stops()
    await asyncio.sleep(2 * sender.POLL_SECONDS)
    async with another_gateway(stack, http_port=port):
        run = await running
    assert (run.status, len(results_in(output)), "Waiting" in run.said) == (0, 13, True)


async def test_a_stack_that_fails_everything_stops_it_and_a_rerun_retries(
    batch, folder, output, monkeypatch
):
    async def fail(*_):
        raise TriptychError("out of order")

    for number in range(5):
        CAT.save(folder / f"{number}.png")
    with monkeypatch.context() as patch:
        patch.setattr(Recovery, "run", fail)
        patch.setattr(job, "MOST_FAULTS_IN_A_ROW", 2)
        patch.setattr(sender, "FIRST_PAUSE_SECONDS", 0.001)
        patch.setattr(sender, "POLL_SECONDS", 0.01)
        run = await batch(folder, *ASK, "--max-concurrency=1")
    assert (run.status, "2 requests in a row" in run.said) == (1, True)
    assert [each["error"]["code"] for each in results_in(output).values()] == ["internal"] * 2
    assert (await batch(folder, *ASK)).status == 0
    assert len(list(map(text_of, results_in(output).values()))) == 6


async def test_a_file_that_changes_under_it_gets_no_answer(batch, folder, output, monkeypatch):
    chunks = Upload.chunks
    monkeypatch.setattr(Upload, "chunks", lambda self: CUP.save(folder / "cat.png") or chunks(self))
    assert (await batch(folder, *ASK)).status == 3
    assert "changed while" in results_in(output)["cat.png"]["error"]["message"]


async def test_the_summary_counts_retries(batch, folder, monkeypatch):
    async def away_once(*arguments, run=Recovery.run):
        monkeypatch.setattr(Recovery, "run", run)
        raise TriptychError.with_code("UNAVAILABLE", "away")

    monkeypatch.setattr(Recovery, "run", away_once)
    result = await batch(folder, *ASK)
    assert result.status == 0
    assert "Requests that were sent again: 1." in result.said
