"""Finds the letters that PDFium has no glyph for, and a font on this host that has them."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pypdfium2
from pikepdf import Dictionary, Name, Page, Pdf, Stream
from pypdfium2 import raw as pdfium

from triptych.errors import InvalidRequest
from triptych.media.pdf.objects import dictionary, items

UndrawnLetters = dict[str, str]  # by the name of their font

LAST_BUILT_IN = "\u00ff"  # PDFium's own fonts stand in for any that has only such letters
NONSYMBOLIC = 32  # a font's flag
FONT_FILES = ("/FontFile", "/FontFile2", "/FontFile3")
INVISIBLE = pdfium.FPDF_TEXTRENDERMODE_INVISIBLE  # as the text behind a scan is


@dataclass
class BorrowedLetters:
    """A page's visible letters beyond Latin-1, in fonts that its file does not embed."""

    has_any: bool = False
    undrawn: UndrawnLetters = field(default_factory=dict)

    @classmethod
    def on_page(cls, source: Page, page: pypdfium2.PdfPage) -> Self:
        found = cls()
        fonts = [font for font in _fonts_of(source) if not is_embedded(font)]
        composite = {_name(font) for font in fonts if font.get("/Subtype") == Name.Type0}
        if fonts:
            with closing(page.get_textpage()) as text:
                for index in range(text.count_chars()):
                    found._note(text, index, composite)
        return found

    def check_drawn(self) -> None:
        if self.undrawn:
            raise no_font_for("".join(self.undrawn.values()))

    def _note(self, text: pypdfium2.PdfTextPage, index: int, composite: set[str]) -> None:
        letter = chr(min(pdfium.FPDFText_GetUnicode(text, index), sys.maxunicode))
        # Such text numbers the glyphs of its own font, and would be other letters in any other.
        is_unknown = composite and pdfium.FPDFText_HasUnicodeMapError(text, index)
        if not (is_unknown or (letter > LAST_BUILT_IN and letter.isalnum())):
            return
        run = text.get_textobj(index)
        if not run or pdfium.FPDFTextObj_GetTextRenderMode(run) == INVISIBLE:
            return
        font = run.get_font()
        name = font.get_base_name()
        if font.is_embedded or (is_unknown and name not in composite):
            return
        self.has_any = True
        if is_unknown or not pdfium.FPDFFont_GetGlyphPath(font, ord(letter), 12):
            shown = "\N{REPLACEMENT CHARACTER}" if is_unknown else letter
            self.undrawn[name] = self.undrawn.get(name, "") + shown


def no_font_for(letters: str) -> InvalidRequest:
    code_point = ord(max(letters))  # the letters themselves are the user's content
    return InvalidRequest(
        f"it has text, such as U+{code_point:04X}, in a font that is neither embedded nor "
        "installed. Embed the font, or give the encoder's host fontconfig and one for that script"
    )


def host_font(letters: str) -> Path | None:
    """The file of a plain font that has all these letters."""
    if not shutil.which("fc-match"):
        return None
    wanted = {ord(letter) for letter in letters if letter.isalnum()}
    pattern = "sans:charset=" + " ".join(f"{each:x}" for each in wanted)
    command = ["fc-match", "--format=%{file}\n%{charset}", pattern]
    file, _, charset = subprocess.run(command, capture_output=True, text=True).stdout.partition(
        "\n"
    )
    # It gives its nearest font even if that lacks some.
    spans = [[int(end, 16) for end in span.split("-")] for span in charset.split()]
    has_all = all(any(span[0] <= each <= span[-1] for span in spans) for each in wanted)
    return Path(file) if file and has_all else None


def embed_host_fonts(file: Pdf, page: Page, undrawn: UndrawnLetters) -> None:
    """PDFium looks on the host for Chinese, Japanese and Korean, but not for Cyrillic or Greek."""
    for font in _fonts_of(page):
        letters = undrawn.get(_name(font))
        if letters and font.get("/Subtype") != Name.Type0 and (found := host_font(letters)):
            program = file.make_stream(found.read_bytes())
            font.Subtype, font.BaseFont = Name.TrueType, Name.Borrowed
            font.FontDescriptor = Dictionary(Flags=NONSYMBOLIC, FontFile2=program)


def font_files(font: Any) -> list[Any]:
    descriptors = [dictionary(each, "/FontDescriptor") for each in _with_descendants(font)]
    return [each[key] for each in descriptors for key in FONT_FILES if key in each]


def is_embedded(font: Any) -> bool:
    return bool(font_files(font)) or font.get("/Subtype") == Name.Type3


def _with_descendants(font: Any) -> list[Any]:
    return [font, *map(dictionary, items(font.get("/DescendantFonts")))]


def _name(font: Any) -> str:
    return str(_with_descendants(font)[-1].get("/BaseFont")).lstrip("/")


def _fonts_of(page: Page) -> Iterator[Any]:
    """Those of the page, of its annotations, and of the forms that they draw."""
    annotations = items(page.get("/Annots"))
    pending = [page.obj, *(dictionary(each, "/AP", "/N") for each in annotations)]
    seen = set()
    while pending:
        resources = dictionary(pending.pop(), "/Resources")
        yield from (dictionary(font) for _, font in dictionary(resources, "/Font").items())
        for _, form in dictionary(resources, "/XObject").items():
            if isinstance(form, Stream) and form.objgen not in seen:
                seen.add(form.objgen)
                pending.append(form)
