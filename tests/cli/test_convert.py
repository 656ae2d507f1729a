"""`triptych convert`, against a model that says what it is told to."""

import asyncio
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tests.support.builders.scripted import scripted_stack
from tests.support.documents import file_part, text_pdf
from tests.support.pictures import photo
from tests.support.stack import running_stack
from triptych import document
from triptych_cli.convert import source
from triptych_cli.convert.markup import from_doctags, from_markdown
from triptych_cli.main import app

HEADING = "<!-- Written by triptych convert -->\n\n"
BOX = "<loc_1><loc_2><loc_30><loc_40>"


@pytest.fixture(scope="module")
async def scripted(tiny, tmp_path_factory):
    async with scripted_stack(tiny, tmp_path_factory.mktemp("convert"), "none") as stack:
        yield stack


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in/2024").mkdir(parents=True)
    (tmp_path / "in/2024/Bericht ü.v2.pdf").write_bytes(text_pdf("One", "Two"))
    return tmp_path / "in"


@pytest.fixture
def convert(scripted, folder):
    def steps():
        return sum(each.describe().load.batches for each in (scripted.prefill, scripted.decode))

    async def invoke(*flags, source=folder, output=folder.parent / "out"):
        before = steps()
        arguments = ["convert", source, "-o", output, "--gateway", scripted.gateway.url, *flags]
        result = await asyncio.to_thread(CliRunner().invoke, app, list(map(str, arguments)))
        assert isinstance(result.exception, SystemExit | None), repr(result.exception)
        files = {str(each.relative_to(output)): each.read_text() for each in output.rglob("*.md")}
        has_asked = steps() > before
        return SimpleNamespace(
            status=result.exit_code, said=result.stderr, files=files, has_asked=has_asked
        )

    return invoke


async def test_each_document_gets_a_file_and_a_rerun_keeps_edits(scripted, folder, convert):
    scripted.say("```markdown\n# Título\n```")
    photo(size=(40, 30)).save(folder / "scan.png")
    (folder / "scan.pdf").write_bytes(text_pdf("Three"))
    (folder / "notes.txt").write_text("no document")
    first = await convert()
    page = "<!-- page {} -->\n\n# Título\n".format
    assert first.files == {
        "2024/Bericht ü.v2.md": f"{HEADING}{page(1)}\n{page(2)}",
        "scan.png.md": HEADING + page(1),
        "scan.pdf.md": HEADING + page(1),
    }
    assert (first.status, "notes.txt: skipped" in first.said) == (0, True)

    (folder.parent / "out/scan.png.md").unlink()
    (folder.parent / "out/scan.pdf.md").write_text(edited := f"{HEADING}Mended")
    again = await convert()
    assert (again.files, again.has_asked) == (first.files | {"scan.pdf.md": edited}, False)


async def test_a_page_that_is_cut_is_marked_until_it_is_whole(scripted, convert):
    scripted.say("A long page")
    for has_asked in (True, False):
        cut = await convert("--max-tokens=6")
        [text] = cut.files.values()
        assert text.count("> Not fully converted: it reached the length limit\n\nA long") == 2
        assert (cut.status, cut.has_asked) == (3, has_asked)
        assert "v2.pdf#page=2: it reached the length limit" in cut.said
    whole = await convert("--max-tokens=60")
    assert (whole.status, "WARNING" in str(whole.files)) == (0, False)


async def test_a_loop_is_tried_once_more(scripted, convert, monkeypatch):
    scripted.say("Hm " + "ab" * 300)
    looped = await convert("--pages=1")
    assert (looped.status, "fell into a loop" in str(looped.files)) == (3, True)
    assert "sent again: 1." in looped.said

    ends_soon = {"stop_token_ids": scripted.tokenizer.encode("a", add_special_tokens=False)}
    monkeypatch.setattr(source, "SECOND_TRY", ends_soon)
    mended = await convert("--pages=1", "--max-tokens=500")
    assert (mended.status, *mended.files.values()) == (0, f"{HEADING}<!-- page 1 -->\n\nHm\n")


async def test_a_damaged_file_fails_alone(scripted, folder, convert):
    scripted.say("Fine")
    (folder / "bad.pdf").write_bytes(text_pdf("Hi")[:200])
    result = await convert()
    assert (result.status, len(result.files)) == (3, 2)
    assert "Not fully converted: bad.pdf: the PDF is truncated" in result.files["bad.md"]


async def test_it_replaces_no_file_that_it_did_not_write(folder, convert):
    (folder / "2024/Bericht ü.v2.md").write_text("My notes")
    result = await convert(output=folder)
    assert (result.status, result.has_asked, *result.files.values()) == (1, False, "My notes")
    assert "did not write it" in result.said


def test_doctags_become_markdown():
    table = f"<otsl>{BOX}<ched>A<ched>B<nl><fcel>1<fcel>2<nl></otsl>"
    footer = f"<page_footer>{BOX}7</page_footer>"
    title = f"<section_header_level_1>{BOX}Results</section_header_level_1>"
    lines = from_doctags(f"<doctag>{title}\n{table}\n{footer}</doctag>").replace(" ", "").split()
    assert (lines[0], lines[1], lines[3:]) == ("##Results", "|A|B|", ["|1|2|"])
    assert from_doctags(f"<doctag>{footer}</doctag>") == "7"
    with pytest.raises(ValueError, match="outside any element"):
        from_doctags("Plain words")


def test_a_page_of_code_keeps_its_fence():
    assert from_markdown("```python\npass\n```\n") == "```python\npass\n```"


@pytest.mark.parametrize(
    ("family", "prompt", "dpi"),
    [
        ("paddleocr_vl", "OCR:", 144),
        ("glm_ocr", "Text Recognition:", 200),
        ("lighton_ocr", "", 200),
    ],
)
async def test_a_document_model_is_asked_as_it_was_trained(tiny, tmp_path, family, prompt, dpi):
    (pdf := tmp_path / "a.pdf").write_bytes(text_pdf("One"))
    async with running_stack(tiny(family), topology="epd") as stack:
        arguments = [pdf, "-o", tmp_path, "--max-tokens=9", "--gateway", stack.gateway.url]
        await asyncio.to_thread(CliRunner().invoke, app, ["convert", *map(str, arguments)])
        files = [document(pdf, dpi=dpi)]
        expected = await stack.client.generate(prompt, files=files, temperature=0, max_tokens=9)
    assert expected.usage.cached_tokens > expected.usage.prompt_tokens - 17
    assert (tmp_path / "a.md").read_bytes().decode().endswith(f"{expected.text.strip()}\n")


async def test_a_file_part_chooses_its_dpi(stack):
    async def tokens(**fields):
        content = [file_part(text_pdf("One"), **fields)]
        body = {"messages": [{"role": "user", "content": content}]}
        return (await stack.http.post("/tokenize", json=body)).json()

    assert (await tokens(dpi=300))["count"] > (await tokens())["count"]
    assert "dpi" in (await tokens(dpi=9999))["error"]["message"]
