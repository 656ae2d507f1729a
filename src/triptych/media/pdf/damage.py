"""Refuses a page whose content, images or fonts are damaged. PDFium would draw what is left."""

import re
import zlib
from contextlib import suppress
from typing import Any

import pikepdf
import pypdfium2
from pikepdf import Name, Pdf, Stream

from triptych.errors import InvalidRequest
from triptych.media.pdf.fonts import font_files
from triptych.media.pdf.objects import dictionary, items, numbers

FLATE, JPEG = "/FlateDecode", "/DCTDecode"
OTHER_CODECS = {"/JPXDecode", "/JBIG2Decode", "/CCITTFaxDecode"}
FLUSHED = b"\0\0\xff\xff"  # some programs end a stream so, and never write its last block
PIECE_BYTES = 2**14
JPEG_END = b"\xff\xd9"  # which some lack
LOST_OBJECT = re.compile(r"not found in file|expected (n n|\d+ \d+) obj")  # in qpdf's warnings
HARMLESS_JPEG = re.compile(r"\b[12]?\d extraneous bytes|subsampling|JFIF|Adobe|Invalid SOS")


class DamageCheck:
    """A walk over the streams that a page draws. Its resources may list those of other pages."""

    def __init__(self, file: Pdf) -> None:
        self._file = file
        self._seen: set[tuple[int, int]] = set()  # pages share their fonts
        self._has_warned = False
        self._has_unchecked_images = False  # in a codec that only PDFium can try

    def check_page(self, page: pikepdf.Page, loaded: pypdfium2.PdfPage) -> None:
        self._has_unchecked_images = False
        contents, resources = page.obj.get("/Contents"), dictionary(page.obj, "/Resources")
        parts = list(contents) if isinstance(contents, pikepdf.Array) else [contents]
        is_blank = contents is None and not self._may_have_lost_objects()
        if not (is_blank or all(isinstance(each, Stream) for each in parts)):
            raise _damaged("a part of its content is missing")
        for part in parts:
            self._check_bytes(part, "its content")
        self._check_drawn_by(page, resources)
        for annotation in items(page.get("/Annots")):
            if isinstance(appearance := dictionary(annotation, "/AP").get("/N"), Stream):
                self._check_form(appearance, resources)
        if self._has_unchecked_images:
            for image in loaded.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
                try:
                    image.get_bitmap()
                except pypdfium2.PdfiumError:
                    raise _damaged("an image cannot be decoded") from None

    def _may_have_lost_objects(self) -> bool:
        """One that is lost reads as none, which an undamaged file may hold too."""
        self._has_warned |= any(map(LOST_OBJECT.search, self._file.get_warnings()))
        return self._has_warned

    def _check_drawn_by(self, content: Any, resources: Any) -> None:
        instructions: Any = pikepdf.parse_content_stream(content, "Do Tf")
        used = {(str(operator), *operands[:1]) for operands, operator in instructions}
        for operator, name in (each for each in used if isinstance(each[-1], Name)):
            if operator == "Tf":
                self._check_font(dictionary(dictionary(resources, "/Font").get(name)))
            elif not isinstance(drawn := dictionary(resources, "/XObject").get(name), Stream):
                raise _damaged("an image or a drawing is missing")
            elif drawn.get("/Subtype") == Name.Form:
                self._check_form(drawn, resources)
            else:
                for image in (drawn, drawn.get("/SMask"), drawn.get("/Mask")):
                    self._check_bytes(image, "an image")

    def _check_form(self, form: Any, outer_resources: Any) -> None:
        if form.objgen not in self._seen:
            self._check_bytes(form, "a drawing")
            self._check_drawn_by(form, form.get("/Resources", outer_resources))

    def _check_bytes(self, stream: Any, what: str) -> None:
        if not isinstance(stream, Stream) or stream.objgen in self._seen:
            return
        self._seen.add(stream.objgen)
        *outer, codec = [str(each) for each in items(stream.get("/Filter"))] or [""]
        self._has_unchecked_images |= codec in OTHER_CODECS
        if codec == FLATE and not _inflates(_unwrapped(stream, outer)):
            raise _damaged(f"{what} cannot be decompressed")
        if codec == JPEG:
            self._check_jpeg(_unwrapped(stream, outer), numbers(stream.get("/Height")))

    def _check_font(self, font: Any) -> None:
        if "/Subtype" not in font and self._may_have_lost_objects():
            raise _damaged("a font is missing")
        glyphs = [glyph for _, glyph in dictionary(font, "/CharProcs").items()]
        for program in font_files(font) + glyphs:
            self._check_bytes(program, "a font")

    def _check_jpeg(self, data: bytes, height: list[float]) -> None:
        """Pillow hides libjpeg's warnings, which are all that it says of most damage."""
        import simplejpeg  # a client lacks it, and checks nothing

        try:
            # A scanner may not know the height yet as it writes the header. PDFium corrects that.
            if [simplejpeg.decode_jpeg_header(data, strict=False)[0]] == height:
                simplejpeg.decode_jpeg(data + JPEG_END, "GRAY", min_width=1)
                return
        except ValueError as error:
            is_padded = "extraneous" in str(error) and bytes(16) + JPEG_END in data
            if not (is_padded or HARMLESS_JPEG.search(str(error))):
                raise _damaged(f"an image cannot be decoded ({error})") from None
        self._has_unchecked_images = True


def _unwrapped(stream: Any, filters: list[str]) -> bytes:
    """The stream's bytes, after these first of its filters."""
    data: bytes = stream.read_raw_bytes()
    if not filters:
        return data
    with Pdf.new() as scratch:
        wrapped = scratch.make_stream(data, Filter=list(map(Name, filters)))
        return wrapped.read_bytes(pikepdf.StreamDecodeLevel.specialized)


def _inflates(data: bytes) -> bool:
    """Whether it is whole, and matches its checksum if it has one. qpdf checks neither."""
    inflater, checksum = zlib.decompressobj(-zlib.MAX_WBITS), 1
    with suppress(zlib.error):
        for start in range(2, len(data), PIECE_BYTES):
            checksum = zlib.adler32(
                inflater.decompress(data[start : start + PIECE_BYTES]), checksum
            )
        if not inflater.eof:
            return not data.strip() or data.rstrip(b"\r\n").endswith(FLUSHED)
        stored = inflater.unused_data[:4]
        return len(stored) < 4 or int.from_bytes(stored) in (checksum, 0)
    return False


def _damaged(cause: str) -> InvalidRequest:
    return InvalidRequest(f"the page is damaged: {cause}")
