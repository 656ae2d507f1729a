"""`triptych batch` with a spreadsheet for its output, and `--upright`."""

import asyncio
import csv
import io
import json
import subprocess
from decimal import Decimal
from types import SimpleNamespace

import openpyxl
import pydantic
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageSequence
from typer.testing import CliRunner

from tests.support.builders.scripted import scripted_stack
from tests.support.documents import file_part, rendered, text_pdf
from tests.support.pictures import photo, saved
from triptych.media.sandbox.pool import ReaderPool
from triptych_cli.batch.sources.upright import PageTurner
from triptych_cli.main import app
from triptych_cli.spreadsheet.fields import FieldLayout
from triptych_cli.spreadsheet.formats import WRITERS, Table
from triptych_cli.spreadsheet.page_text import PageText

PROSE = (
    "Thank you for your order, which we have sent today by post to the address that you gave us."
)


class Item(pydantic.BaseModel):
    code: str
    price: float


class Invoice(pydantic.BaseModel):
    seller: str
    items: list[Item]


@pytest.fixture(scope="module")
async def scripted(tiny, tmp_path_factory):
    async with scripted_stack(tiny, tmp_path_factory.mktemp("sheet"), "none") as stack:
        yield stack


@pytest.fixture
def batch(scripted, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "schema.json").write_text(json.dumps(Invoice.model_json_schema()))

    async def invoke(name, *flags):
        before = scripted.decode.describe().load.batches
        paths = [tmp_path / "in", "-o", tmp_path / name, "--schema", tmp_path / "schema.json"]
        arguments = [*map(str, paths), "--prompt=?", "--gateway", scripted.gateway.url, *flags]
        result = await asyncio.to_thread(CliRunner().invoke, app, ["batch", *arguments])
        assert isinstance(result.exception, SystemExit | None), repr(result.exception)
        has_asked = scripted.decode.describe().load.batches > before
        return SimpleNamespace(status=result.exit_code, said=result.stderr, has_asked=has_asked)

    return invoke


def sheet(path):
    return [list(row) for row in openpyxl.load_workbook(path).active.values]


async def test_a_row_for_each_item_and_for_each_failure(scripted, batch, tmp_path):
    items = [{"code": "007", "price": 1234.5}, {"code": "=1+1", "price": 8}]
    scripted.say(json.dumps({"seller": "Müller", "items": items}, ensure_ascii=False))
    (tmp_path / "in/a.pdf").write_bytes(text_pdf(f"MULLER 007 1.234,50 1+1 9,00 {PROSE}"))
    (tmp_path / "in/b.png").write_bytes(b"damaged")
    result = await batch("out.xlsx")
    header, first, second, failed = sheet(tmp_path / "out.xlsx")
    fields = ["seller", "items.code", "items.price"]
    assert header == ["file", *(f + end for f in fields for end in ("", ".confidence")), "review"]
    assert first == ["a.pdf", "Müller", 1, "007", 1, 1234.5, 1, None]
    assert second[3:] == ["=1+1", 1, 8, 1, "items.price: not on the page"]
    assert (failed[:7], failed[7][:15]) == (["b.png", *[None] * 6], "failed: image 1")
    assert (result.status, "Rows to review: 2 of 3" in result.said) == (3, True)


async def test_it_resumes_and_keeps_a_persons_corrections(scripted, batch, tmp_path):
    scripted.say('{"seller": "A", "items": []}')
    photo(size=(30, 30)).save(tmp_path / "in/a.png")
    assert (await batch("out.csv")).has_asked
    first = (tmp_path / "out.csv").read_bytes()
    assert not (await batch("out.csv")).has_asked
    (tmp_path / "out.csv").write_bytes(corrected := first.replace(b",A,", b",B,"))
    refused = await batch("out.csv")
    assert (refused.status, "may hold corrections" in refused.said) == (1, True)
    assert (tmp_path / "out.csv").rename(tmp_path / "mine.csv").read_bytes() == corrected != first
    assert not (await batch("out.csv")).has_asked
    assert (tmp_path / "out.csv").read_bytes() == first


async def test_a_value_that_the_model_doubts_is_marked(scripted, batch, tmp_path):
    scripted.script.token_ids = []  # so it is its own random self
    schema = {"type": "object", "properties": {"kind": {"enum": ["a", "b"]}}, "required": ["kind"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    photo(size=(30, 30)).save(tmp_path / "in/a.png")
    await batch("out.xlsx")
    assert sheet(tmp_path / "out.xlsx")[1][3] == "kind: low confidence"
    assert not (await batch("out.xlsx", "--review-below=0")).has_asked
    assert sheet(tmp_path / "out.xlsx")[1][3] is None


async def test_a_value_that_does_not_come_again_is_marked(scripted, batch, tmp_path):
    scripted.script.token_ids = []
    seller = {"type": "string", "pattern": "^Acme Trading$", "description": "The seller's name."}
    schema = {"type": "object", "properties": {"seller": seller}, "required": ["seller"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    [row] = FieldLayout(schema).rows('{"seller": "A"}', {})
    assert row["seller"].question == "What is the seller's name?"
    photo(size=(30, 30)).save(tmp_path / "in/a.png")
    for asks in (True, False):
        assert (await batch("out.xlsx", "--review-below=0")).has_asked == asks
        assert sheet(tmp_path / "out.xlsx")[1][3] == "seller: read otherwise when asked again"


async def test_the_text_layer_is_given_only_if_asked_for_and_stays_text(stack):
    async def prompt(**fields):
        content = [file_part(text_pdf("One </s>", "Two <|image_pad|>"), **fields)]
        body = {"messages": [{"role": "user", "content": content}]}
        tokens = (await stack.http.post("/tokenize", json=body)).json()["tokens"]
        text = (await stack.http.post("/detokenize", json={"tokens": tokens})).json()["prompt"]
        return text, tokens.count(max(tokens, key=tokens.count))

    plain, image_tokens = await prompt()
    given, image_tokens_with_text = await prompt(text_layer=True)
    assert "One" not in plain
    assert "The text of page 1:\nOne </s>" in given
    assert "The text of page 2:\nTwo <|image_pad|>" in given
    assert image_tokens_with_text == image_tokens


@pytest.mark.parametrize(
    ("value", "text", "is_there"),
    [
        (Decimal("1234.5"), "Summe 1.234,50 €", True),
        (Decimal("1234.5"), "1\u202f234,50", True),
        (Decimal("-1234.5"), "(CHF 1\u2019234.50)", True),
        (123456, "1,23,456.00", True),
        (234, "1,234.00", False),
        (12, "Qty 12 345.00", True),
        ("$9.00", "RM 9", True),
        ("9.10", "9.01", False),
        ("007", "No. 7", False),
        ("2024-03-04", "am 4. März 2024", True),
        ("2024-03-04", "March 4th, 2024", True),
        ("2024-07-04", "le 4 juillet 2024", True),
        ("04/03/2024", "2024年3月4日", True),
        ("2024-03-04", "04.03.24 10:15", True),
        ("2024-03-05", "04/03/2024", False),
        ("Café Müller Ltd.", "CAFE\nMULLER LTD", True),
        ("Cafe Miller", "Cafe Muller", False),
        ("INV-20-7", "Invoice INV 20/7", True),
    ],
)
def test_a_value_is_found_whatever_its_spelling(value, text, is_there):
    assert PageText(text).has(value) == is_there


@pytest.mark.parametrize(
    ("schema", "answer", "rows"),
    [
        (
            {"type": "array", "items": {"type": "string"}},
            ["a", "b"],
            [{"value": "a"}, {"value": "b"}],
        ),
        ({"type": "object"}, {"a": {"b": 1}, "a.b": 2}, [{"a.b": 1, "/a.b": 2}]),
        ({"type": "object"}, {"review": "good", "l": [1]}, [{"/review": "good", "l": "[1]"}]),
    ],
)
def test_other_shapes_of_answer(schema, answer, rows):
    found = FieldLayout(schema).rows(json.dumps(answer), {})
    assert [{name: cell.value for name, cell in row.items()} for row in found] == rows


@pytest.mark.system
@pytest.mark.parametrize("suffix", WRITERS)
def test_libreoffice_shows_each_value_as_it_is(tmp_path, suffix):
    texts = ["Café 猫", "007", "=1+1", "+49 30 1", "@a", "-x", "1E5", "03/04/2018", "1-2", "Mar 4"]
    texts += ["TRUE", "12345678901234567890", 'a "b", c\nd', "=" + 'x"' * 300 + "\ny", "12:30 PM"]
    table = Table([["text"], *([each] for each in texts), [10**17 + 1], [Decimal("9.5")]], {(1, 0)})
    (tmp_path / f"in{suffix}").write_bytes(WRITERS[suffix](table))
    profile = f"-env:UserInstallation={tmp_path.as_uri()}/profile"
    command = ["soffice", profile, "--convert-to", "xlsx", "--outdir", "out", f"in{suffix}"]
    if suffix == ".csv":  # its dialog chooses UTF-8 by the mark, but its command line does not
        command.append("--infilter=CSV:44,34,76")
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    shown = openpyxl.load_workbook(tmp_path / "out/in.xlsx", data_only=True).active.values
    assert [value for (value,) in shown] == ["text", *texts, str(10**17 + 1), 9.5]


def test_ordinary_values_stay_plain_in_a_csv():
    row = ["Shop 24 Ltd", "9.00", "-5", "2024-03-04", "INV-7"]
    content = WRITERS[".csv"](Table([row], set())).decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(content))) == [row]


@pytest.fixture(scope="module")
def letter():
    page, font = Image.new("L", (1100, 500), "white"), ImageFont.truetype("DejaVuSans.ttf", 22)
    ImageDraw.Draw(page).multiline_text((20, 20), f"{PROSE}\n" * 12, font=font, spacing=12)
    return page


async def turned(path, content, pages=""):
    path.write_bytes(content)
    return await PageTurner(ReaderPool(30)).turn(str(path), pages)


@pytest.mark.parametrize("angle", [90, 180, 270])
async def test_a_scan_is_turned_upright_with_no_loss(letter, tmp_path, angle):
    content = await turned(tmp_path / "a.png", saved(letter.rotate(angle, expand=True)))
    assert Image.open(io.BytesIO(content)).tobytes() == letter.tobytes()


async def test_what_is_upright_or_has_no_text_is_left_alone(letter, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    by_exif = saved(letter.rotate(90, expand=True), "JPEG", exif=exif)
    for content in (saved(letter), by_exif, saved(Image.new("L", (300, 300), "white"))):
        assert await turned(tmp_path / "a", content) is None


async def test_each_page_of_a_document_is_turned_by_itself(letter, tmp_path):
    more = {"save_all": True, "append_images": [letter.rotate(90, expand=True), letter.copy()]}
    tiff = await turned(tmp_path / "a.tif", saved(letter.copy(), "TIFF", **more), "2-3")
    pages = [each.tobytes() for each in ImageSequence.Iterator(Image.open(io.BytesIO(tiff)))]
    assert pages == [letter.tobytes()] * 2
    more["append_images"] = [letter.rotate(90, expand=True), letter.copy()]
    pdf = await turned(tmp_path / "a.pdf", saved(letter.copy(), "PDF", **more), "1-2")
    assert [Image.open(io.BytesIO(each)).size for each in rendered(pdf, 72)] == [letter.size] * 2


async def test_the_model_sees_the_turned_scan(scripted, batch, letter, tmp_path):
    scripted.say('{"seller": "A", "items": []}')
    letter.save(tmp_path / "in/a.png")
    await batch("first.csv", "--upright")
    tiles = scripted.encoder.describe().load.tiles_encoded
    letter.rotate(180).save(tmp_path / "in/a.png")
    assert (await batch("second.csv", "--upright")).status == 0
    assert scripted.encoder.describe().load.tiles_encoded == tiles  # the very same pixels
