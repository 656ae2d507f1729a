"""A PDF or a TIFF is its pages, and a bad one fails alone."""

import asyncio
import base64
import ctypes
import os
import re
import time

import psutil
import pytest
from PIL import Image

from tests.support.documents import endless_pdf, file_part, rendered, stream, text_pdf
from tests.support.pictures import photo, saved
from tests.support.readers import render_page
from tests.support.stack import eventually, fleet, refused, running_stack
from triptych import TriptychError, document, message
from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media import pdf
from triptych.media.image.decoding import load_image, read_page_headers
from triptych.media.pages import select_pages
from triptych.media.pdf.file import PdfFile
from triptych.media.sandbox import pool
from triptych.media.sandbox.pool import ReaderPool
from triptych.multimodal.document import pdf_page
from triptych.settings import Limits

THREE_PAGES = text_pdf("One", "Two", "Three")
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 0}
LOCK = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >> /ID [<00> <00>]" % (
    b"11" * 32,
    b"22" * 32,
)


async def outcome(client, **options):
    """The log-probabilities tell images apart even where a random model's tokens do not."""
    answer = await client.generate("Read this.", **GREEDY, **options)
    logprobs = [token.logprob.logprob for token in answer.tokens]
    return answer.usage.prompt_tokens, answer.token_ids, logprobs


def like(expected):
    prompt_tokens, token_ids, logprobs = expected
    return prompt_tokens, token_ids, pytest.approx(logprobs, abs=1e-4)


async def chat(stack, *parts):
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    return await stack.http.post("/v1/chat/completions", json=body)


async def test_a_pdfs_answer_is_that_of_its_rendered_pages(stack):
    pages = rendered(THREE_PAGES)
    whole = await outcome(stack.client, images=pages)
    assert await outcome(stack.client, files=[THREE_PAGES]) == like(whole)
    assert await outcome(stack.client, images=[THREE_PAGES]) == like(whole)
    assert await outcome(stack.client, files=[document(THREE_PAGES, "3,1-2")]) != like(whole)
    mixed = await outcome(stack.client, files=[document(THREE_PAGES, "2-")], images=[photo()])
    assert mixed == like(await outcome(stack.client, images=[*pages[1:], photo()]))


async def test_a_tiff_is_its_pages_each_upright(stack):
    pages = [photo(), photo("camera", (90, 60)), photo("coffee").convert("1")]
    tiff = saved(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    assert await outcome(stack.client, images=[tiff]) == like(
        await outcome(stack.client, images=pages)
    )
    last = await outcome(stack.client, files=[document(tiff, "3")])
    assert last == like(await outcome(stack.client, images=pages[2:]))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
def test_no_cut_tiff_passes_for_one_with_fewer_pages():
    page = photo(size=(8, 8))
    for compression in ("raw", "tiff_lzw"):
        tiff = saved(page, "TIFF", save_all=True, append_images=[page] * 2, compression=compression)
        for length in range(8, len(tiff), 7):
            try:
                count, _ = read_page_headers(tiff[:length], Limits(), "")
                pictures = [load_image(tiff[:length], Limits(), each + 1) for each in range(count)]
            except InvalidRequest:
                continue
            assert [each.tobytes() for each in pictures] == [page.tobytes()] * 3, length


async def test_pages_spread_over_the_encoders_and_are_cached_apart(tiny):
    def encoded():
        return [each.describe().load.tiles_encoded for each in workers.encoder]

    file = text_pdf("One", "Two", "Three", "Four")
    async with fleet(tiny("smolvlm"), (2, 1, 1), pdf_dpi=72) as workers:
        answer = await outcome(workers.client, files=[file])
        first = encoded()
        assert min(first) > 0
        await outcome(workers.client, files=[document(file, "4,2")])
        assert encoded() == first
        assert answer == like(await outcome(workers.client, images=rendered(file, dpi=72)))


async def test_every_api_takes_a_pdf(stack, sdk):
    expected = (await stack.client.generate("Hi", files=[THREE_PAGES], max_tokens=1)).usage
    part, text = file_part(THREE_PAGES), {"type": "text", "text": "Hi"}
    url, encoded = part["file"]["file_data"], base64.b64encode(THREE_PAGES).decode()
    for file in (part["file"], {"file_data": encoded}, {"file_url": url, "pages": "1 - 3"}):
        reply = await chat(stack, {"type": "file", "file": file}, text)
        assert reply.json()["usage"]["prompt_tokens"] == expected.prompt_tokens
    content = [{"type": "input_file", "file_data": url}, {"type": "input_text", "text": "Hi"}]
    response = await sdk.responses.create(
        model=stack.model, input=[{"role": "user", "content": content}], max_output_tokens=1
    )
    assert response.usage.input_tokens == expected.prompt_tokens
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded}
    messages = [{"role": "user", "content": [{"type": "document", "source": source}, text]}]
    counted = await stack.http.post("/v1/messages/count_tokens", json={"messages": messages})
    assert counted.json()["input_tokens"] == expected.prompt_tokens


async def test_the_stages_can_be_called_by_hand_with_what_prepare_returns(stack):
    request = pb.PrepareRequest(
        messages=[message("user", "Hi", files=[document(THREE_PAGES, "2-")])]
    )
    request.mm_processor_kwargs.max_pixels = 56 * 56
    prepared = await stack.stub("gateway").Prepare(request)
    for image in prepared.images:
        image.file_index = 0
    encode = pb.EncodeRequest(
        images=prepared.images, files=[THREE_PAGES], layouts=prepared.prompt.images
    )
    tickets = [
        each.segments[0].ticket for each in (await stack.stub("encoder").Encode(encode)).images
    ]
    keys = [layout.key for layout in prepared.prompt.images]
    assert [ticket.embedding.image_key for ticket in tickets] == keys
    release = pb.ReleaseRequest(lease_ids=[ticket.lease_id for ticket in tickets])
    await stack.stub("encoder", "Transfer").Release(release)
    with refused("INVALID_ARGUMENT", "several pages"):
        await stack.stub("encoder").Encode(pb.EncodeRequest(images=[pb.Image(data=THREE_PAGES)]))
    with pytest.raises(TriptychError, match="3 pages, but an embedding file holds one"):
        await stack.client.embed(THREE_PAGES)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (file_part(text_pdf("One", trailer=LOCK)), "document 1: the PDF is encrypted"),
        (file_part(THREE_PAGES[:-200]), "truncated"),
        (file_part(THREE_PAGES + b"9 0 obj\n<< /Type /Pa"), "truncated"),
        (file_part(b"%PDF-1.7\nstartxref\n0\n%%EOF"), "damaged"),
        (file_part(text_pdf()), "no pages"),
        (file_part(text_pdf(*"x" * 101)), "101 pages, and at most 100 may be read (--max-pages)"),
        (file_part(text_pdf("One", size=(900_000, 900_000))), "--max-image-pixels"),
        (file_part(THREE_PAGES, pages="3-4"), "the last is page 3"),
        (file_part(saved(photo()), pages=2), "the last is page 1"),
        (file_part(b"PK\x03\x04 a Word document"), "nor a PDF"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "`file_id` is not supported"),
        ({"type": "file", "file": {"filename": "a.pdf"}}, "needs either `file_data`"),
        (file_part(THREE_PAGES, page=2), "did you mean `pages`"),
        (file_part(THREE_PAGES) | {"pages": "2"}, "`pages` is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_file_is_refused_by_its_cause(stack, part, cause):
    reply = await chat(stack, part)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


async def test_a_scan_at_a_point_to_the_pixel_is_rendered_at_that(stack):
    scan = saved(Image.new("1", (4960, 7016), 1), "PDF")
    request = pb.PrepareRequest(messages=[message("user", "Hi", files=[scan], detail="low")])
    request.mm_processor_kwargs.max_pixels = 56 * 56
    [image] = (await stack.stub("gateway").Prepare(request)).images
    assert image.page.dpi == 72
    with pytest.raises(InvalidRequest, match="--max-image-pixels"):  # it would be illegible
        pdf_page(1, (595, 842), 144, Limits(max_image_pixels=10_000))


async def test_the_page_limit_is_for_what_a_request_reads(stack):
    long = text_pdf(*"x" * 101)
    assert (await chat(stack, file_part(long, pages=101))).is_success
    assert "102 pages" in (await chat(stack, *[file_part(long, pages="51-")] * 2)).text


async def test_a_pdf_that_never_finishes_rendering_fails_alone(stack):
    others = {role: getattr(stack, role) for role in ("prefill", "decode")}
    async with running_stack(stack.model, others, encoder={"media_timeout_seconds": 3}) as own:
        endless = asyncio.create_task(own.client.generate("Hi", files=[endless_pdf()] * 9))
        assert (await own.client.generate("Hi", images=[photo()], max_tokens=1)).token_ids
        cause = r"document \d, page 1: .*(--media-timeout-seconds|crashed)"
        with pytest.raises(TriptychError, match=cause):
            await endless
        assert (await own.client.generate("Hi", files=[THREE_PAGES], max_tokens=1)).token_ids
        await own.assert_nothing_held()


async def test_a_reader_that_crashes_or_is_not_wanted_is_replaced(monkeypatch):
    readers = ReaderPool(timeout_seconds=60)
    with pytest.raises(InvalidRequest, match="crashed its reader"):
        await readers.call(ctypes.string_at, 0)
    with pytest.raises(InvalidRequest, match="more than 4 GiB"):
        await readers.call(bytearray, 2**33)
    child = await readers.call(os.getpid)
    assert await readers.call(os.getpid) == child
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(readers.call(time.sleep, 60), 0.2)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    replacement = await readers.call(os.getpid)
    assert replacement != child
    await eventually(lambda: not psutil.pid_exists(child) and not psutil.pid_exists(replacement))


@pytest.mark.parametrize(
    "file",
    [
        b"\xef\xbb\xbf" + THREE_PAGES,
        b"\r\n<b>Warning</b>: headers already sent\n" + THREE_PAGES,
        b"\xac\xed\0\x05ur\0\x02[B\xac\xf3" + THREE_PAGES,
        THREE_PAGES + bytes(5000),
        THREE_PAGES + b"<html>" + b"The page that offered the download. " * 100,
        THREE_PAGES.removesuffix(b"%%EOF\n"),
    ],
    ids=range(6),
)
def test_what_servers_put_around_a_pdf_changes_nothing(file):
    assert pdf.is_pdf(file)
    assert saved(render_page(file, 3, 144).image) == rendered(THREE_PAGES)[2]


def test_a_picture_that_mentions_pdf_is_a_picture():
    assert not pdf.is_pdf(saved(photo(), "JPEG", comment=b"%PDF-1.7"))


def test_a_page_is_turned_and_cropped_as_in_a_viewer():
    file = text_pdf("One", size=(60.3, 40.1), page=b"/Rotate 90 /CropBox [0 0 50.2 40.1]")
    [(_, points)] = PdfFile(file).measure("", 1)
    assert points == pytest.approx((40.1, 50.2))
    assert render_page(file, 1, 144).image.size == (81, 101)


def test_what_was_typed_into_a_form_is_shown():
    def filled(value, form=b""):
        field = b"<< /Subtype /Widget /FT /Tx /T (a) /V (%s) /Rect [2 2 58 38] /DA (/Helv 12 Tf) >>"
        catalogue = b"/AcroForm << /Fields [5 0 R] /NeedAppearances true %s" % (form or b">>")
        more = [field % value, stream(b"<xdp/>")]
        return text_pdf("", catalogue=catalogue, page=b"/Annots [5 0 R]", more=more)

    assert saved(render_page(filled(b"Yes"), 1, 72).image) != saved(
        render_page(filled(b"No"), 1, 72).image
    )
    with pytest.raises(InvalidRequest, match="XFA"):
        PdfFile(filled(b"", b"/XFA 6 0 R >> /NeedsRendering true"))


def test_choices_of_pages():
    for choice, pages in [
        ("", [1, 2, 3]),
        ("2", [2]),
        (" 3, 1 \N{EN DASH} 2", [3, 1, 2]),
        ("2-", [2, 3]),
    ]:
        assert select_pages(choice, count=3, most=3) == pages
    for choice, cause in [
        ("0", "from 1"),
        ("3-2", "upwards"),
        ("4-", "page 4"),
        ("-1", "must be like"),
        ("1 2", "must be like"),
        ("1,,2", "must be like"),
        ("1," * 10**6, "--max-pages"),
    ]:
        with pytest.raises(InvalidRequest, match=re.escape(cause)):
            select_pages(choice, count=3, most=3)
