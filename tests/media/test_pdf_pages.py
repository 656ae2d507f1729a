"""A page is drawn as poppler draws it, or is refused with its cause."""

import io
import random
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.support.documents import pdf_of, stream, text_pdf
from tests.support.pictures import photo, saved
from tests.support.readers import render_page
from tests.support.tools import need, tool
from triptych import TriptychError
from triptych.errors import InvalidRequest
from triptych.media.pdf import fonts

SIZE = (120, 50)
RECT = b"/Rect [5 5 115 45] "
HELVETICA = b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"
FORM = (
    b"/AcroForm << /Fields [5 0 R] /DR << /Font << /Helv %s >> >> /NeedAppearances true >>"
    % HELVETICA
)
FIELD = b"/Subtype /Widget /F 4 /DA (/Helv 12 Tf 0 g) /FT /Tx "
LAYER_OFF = b"/OCProperties << /OCGs [7 0 R] /D << /OFF [7 0 R] >> >> "
LAYER = b"<< /Type /OCG /Name (Draft) /Usage << /View << /ViewState /ON >> >> >>"
SHOWN = b"/AP << /N 6 0 R >> "
APPEARANCE = stream(
    b"BT /F 14 Tf 4 12 Td (12345) Tj ET",
    b"/Subtype /Form /BBox [0 0 110 40] /Resources << /Font << /F %s >> >>" % HELVETICA,
)


def annotated(*annotations, catalogue=b""):
    """Object 6 is an appearance, and 7 a layer."""
    first, *others = (b"<< /Type /Annot %s %s >>" % (RECT, each) for each in annotations)
    page = b"/Annots [5 0 R %s]" % b" ".join(others)
    return text_pdf("", size=SIZE, catalogue=catalogue, page=page, more=[first, APPEARANCE, LAYER])


def drawing(content, resources, *more, catalogue=b""):
    """The objects in `more` are numbered from 5."""
    page = b"/MediaBox [0 0 %d %d] /Contents 4 0 R /Resources << %s >>" % (*SIZE, resources)
    return pdf_of(
        [
            b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalogue,
            b"<< /Type /Pages /Count 1 /Kids [3 0 R] >>",
            b"<< /Type /Page /Parent 2 0 R %s >>" % page,
            content if content.startswith(b"<<") else stream(content),
            *more,
        ]
    )


def unicode(text):
    return b"<FEFF%s>" % text.encode("utf-16-be").hex().encode()


def render(file):
    return render_page(file, 1, 144)


def by_poppler(file):
    command = [tool("pdftoppm"), "-r", "144", "-png"]
    return Image.open(io.BytesIO(subprocess.run(command, input=file, capture_output=True).stdout))


def ink(image):
    return np.asarray(image.convert("L")) < 160


def assert_alike(ours, theirs):
    """Viewers differ in fonts and margins, so each mark need only be near one of the other."""
    for one, other in [(ours, theirs), (theirs, ours)]:
        assert not (ink(one) & ~ink(other.filter(ImageFilter.MinFilter(25)))).any()
    assert ink(ours).sum() == pytest.approx(ink(theirs).sum(), rel=0.5)


NOTE = b"/Subtype /FreeText /BS << /W 0 >> "
MENDED = {
    "a field with no form": annotated(FIELD + b"/T (a) /V (1000.00) " + SHOWN),
    "with no appearance either": annotated(FIELD + b"/T (a) /V (12345)"),
    "a field with no name": annotated(FIELD + b"/V (12345) " + SHOWN, catalogue=FORM),
    "a tick with no state": annotated(
        b"/Subtype /Widget /F 4 /FT /Btn /T (a) /V /Yes /AP << /N << /Yes 6 0 R >> >>"
    ),
    "pypdf's note": annotated(NOTE + b"/Contents (Hello, note) /DA (0 0 0 rg)"),
    "a long note": annotated(
        NOTE + b"/Contents (A note that is too long for a line) /DA (/Helv 10 Tf)"
    ),
    "an arrow": annotated(b"/Subtype /Line /L [10 10 100 40] /C [0 0 0] /LE [/None /OpenArrow]"),
    "a polygon": annotated(b"/Subtype /Polygon /Vertices [10 10 100 40 100 10] /C [0] /IC [0]"),
    "a polyline": annotated(b"/Subtype /PolyLine /Vertices [10 10 100 40 100 10] /C [0 0 0]"),
    "a hidden layer's stamp": annotated(b"/Subtype /Stamp /OC 7 0 R " + SHOWN, catalogue=LAYER_OFF),
    "a hidden layer's field": annotated(
        FIELD + b"/T (a) /V (1) /OC << /Type /OCMD /OCGs [7 0 R] >> " + SHOWN,
        catalogue=LAYER_OFF + FORM,
    ),
    "a hidden layer for the screen": drawing(
        b"/OC /L BDC 9 9 50 20 re f EMC",
        b"/Properties << /L 7 0 R >>",
        *(b"null", b"null", LAYER),
        catalogue=LAYER_OFF,
    ),
}
UNCHANGED = {
    "text": text_pdf("Hello", size=SIZE),
    "a form": annotated(FIELD + b"/T (a) /V (12345) " + SHOWN, catalogue=FORM),
    "a hidden field": annotated(FIELD.replace(b"/F 4", b"/F 2") + b"/T (a) /V (1)", catalogue=FORM),
    "a blank page": text_pdf("", size=SIZE).replace(b"/Contents 4 0 R", b" " * 15),
    "ink": annotated(b"/Subtype /Ink /InkList [[10 10 100 40]] /C [0 0 0]"),
    "a stamp": annotated(b"/Subtype /Stamp " + SHOWN),
}


@pytest.mark.parametrize("name", MENDED | UNCHANGED)
def test_a_page_is_as_poppler_draws_it(name):
    file = (MENDED | UNCHANGED)[name]
    image, is_mended = render(file)
    assert_alike(image, by_poppler(file))
    assert is_mended == (name in MENDED)


def test_a_stamp_with_no_appearance_says_its_name():
    draft, approved = (
        render(annotated(b"/Subtype /Stamp /Name /" + each)) for each in (b"Draft", b"Approved")
    )
    assert ink(draft.image).sum() < ink(approved.image).sum()


def test_merged_forms_keep_their_own_values():
    def two_fields(second_name):
        second = b"/Rect [60 5 115 45] /T (%s) /V (222)" % second_name
        return annotated(FIELD + b"/T (a) /V (111)", FIELD + second, catalogue=FORM)

    assert render(two_fields(b"a")).image == render(two_fields(b"b")).image


def font_page(font, codes):
    return drawing(b"BT /F 20 Tf 4 12 Td <%s> Tj ET" % codes, b"/Font << /F << %s >> >>" % font)


def composite_font(encoding, ordering):
    system = b"/CIDSystemInfo << /Registry (Adobe) /Ordering (%s) /Supplement 2 >>" % ordering
    descendant = b"/Subtype /CIDFontType0 /BaseFont /Song /FontDescriptor << /Flags 6 >> " + system
    return b"/Subtype /Type0 /BaseFont /Song /Encoding /%s /DescendantFonts [<< %s >>]" % (
        encoding,
        descendant,
    )


CYRILLIC = b"/Subtype /TrueType /BaseFont /Arial /Encoding << /Differences [128 /afii10024] >>"
BEYOND_LATIN = {
    "a font that is not embedded": font_page(CYRILLIC, b"808080"),
    "a field": annotated(FIELD + b"/T (a) /V " + unicode("ЖЖЖ"), catalogue=FORM),
    "a note": annotated(NOTE + b"/Contents " + unicode("ЖЖЖ " * 9)),
}


@pytest.mark.parametrize("name", BEYOND_LATIN)
def test_letters_that_pdfium_lacks_are_borrowed_from_the_host_or_refused(name, monkeypatch):
    need(fonts.host_font("Ж"), "fontconfig and a Cyrillic font are not installed")
    image, is_mended = render(BEYOND_LATIN[name])
    assert (ink(image).sum() > 150, is_mended) == (True, True)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InvalidRequest, match=r"U\+0416, in a font that is neither embedded nor"):
        render(BEYOND_LATIN[name])


def test_chinese_is_drawn_or_refused():
    file = font_page(composite_font(b"UniGB-UCS2-H", b"GB1"), b"4E2D6587")
    if fonts.host_font("中文"):
        assert ink(render(file).image).sum() > 150
    else:
        with pytest.raises(InvalidRequest, match=r"U\+6587, in a font that is neither embedded"):
            render(file)


def test_glyph_numbers_without_their_font_are_refused():
    with pytest.raises(InvalidRequest, match="neither embedded nor installed"):
        render(font_page(composite_font(b"Identity-H", b"Identity"), b"002400250026"))


def test_the_text_behind_a_scan_needs_no_font():
    file = font_page(composite_font(b"UniGB-UCS2-H", b"GB1"), b"4E2D6587")
    assert not ink(render(file.replace(b"4 12 Td", b"3 Tr   ")).image).any()


PHOTO = photo(size=(200, 200))
ENCODED = {
    b"FlateDecode": zlib.compress(PHOTO.tobytes()),
    b"DCTDecode": saved(PHOTO, "JPEG"),
    b"JPXDecode": saved(PHOTO, "JPEG2000"),
}


def scan(codec, data):
    entries = b"/Subtype /Image /Width 200 /Height 200 /ColorSpace /DeviceRGB /BitsPerComponent 8"
    image = stream(data, b"%s /Filter /%s" % (entries, codec))
    return drawing(b"120 0 0 50 0 0 cm /I Do", b"/XObject << /I 5 0 R >>", image)


def with_hole(data):
    return data[:2000] + random.Random(0).randbytes(999) + data[2999:]


WORDS = zlib.compress(b"BT /F 9 Tf 4 12 Td (Total: 12345) Tj ET " * 9)
DAMAGED = {
    **{f"no {codec}": (scan(codec, bytes(999)), "an image") for codec in ENCODED},
    **{f"half {codec}": (scan(codec, data[:3000]), "an image") for codec, data in ENCODED.items()},
    "a hole in Flate": (scan(b"FlateDecode", with_hole(ENCODED[b"FlateDecode"])), "an image"),
    "a hole in a JPEG": (scan(b"DCTDecode", with_hole(ENCODED[b"DCTDecode"])), "an image"),
    "a lost image": (drawing(b"/I Do", b"/XObject << /I 9 0 R >>"), "an image or a drawing is"),
    "cut content": (drawing(stream(WORDS[:30], b"/Filter /FlateDecode"), b""), "its content"),
    "lost content": (text_pdf("Hi").replace(b"4 0 obj", bytes(7)), "its content"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_page_is_refused(name):
    file, cause = DAMAGED[name]
    with pytest.raises(InvalidRequest, match=f"the page is damaged: .*{cause}"):
        render(file)


@pytest.mark.parametrize(
    ("codec", "flawed"),
    [
        (b"FlateDecode", lambda data: data[:-4]),  # no checksum
        (b"FlateDecode", lambda data: data + b"\r\n"),
        (b"DCTDecode", lambda data: data[:-2]),  # no end marker
        (b"DCTDecode", lambda data: data[:-2] + bytes(500) + data[-2:]),
        (b"JPXDecode", lambda data: data),
    ],
)
def test_flaws_that_lose_nothing_are_read(codec, flawed):
    whole = ENCODED[codec]
    assert_alike(render(scan(codec, flawed(whole))).image, render(scan(codec, whole)).image)


async def test_a_refusal_names_the_file_and_the_page(stack):
    portfolio = text_pdf(
        "Open this in Acrobat",
        catalogue=b"/Collection << >> /Names << /EmbeddedFiles << /Names [(a) << /F (a) >>] >> >>",
    )
    for file, cause in [
        (DAMAGED["a hole in a JPEG"][0], "document 2, page 1: the page is damaged"),
        (portfolio, "document 2: the PDF is a portfolio"),
    ]:
        with pytest.raises(TriptychError, match=cause) as raised:
            await stack.client.generate("Hi", files=[UNCHANGED["text"], file], max_tokens=1)
        assert raised.value.code == "INVALID_ARGUMENT"
