"""Rewrites the annotations and form fields that PDFium would leave out, or draw wrongly."""

import re
from typing import Any

from pikepdf import Array, Dictionary, Name, Page, Pdf, Stream

from triptych.media.pdf.appearances import draw_path, draw_text
from triptych.media.pdf.fonts import is_embedded
from triptych.media.pdf.layers import Layers
from triptych.media.pdf.objects import dictionary, items, numbers, text

INHERITED = ("/FT", "/Ff", "/V", "/DV", "/DA", "/Q", "/Opt", "/I", "/MaxLen")
DEEPEST_FIELD = 32
HIDDEN, NO_VIEW = 1 << 1, 1 << 5  # an annotation's flags
MULTILINE, PASSWORD = 1 << 12, 1 << 13  # a field's
FONT = re.compile(r"(/\S+)\s+([\d.]+)\s+Tf")
COLOUR = re.compile(r"(?:[\d.]+\s+)+(?:rg|g|k)\b")
NOTE_POINTS = 10


def has_markup(page: Page) -> bool:
    return any(each.get("/Subtype") != Name.Link for each in _annotations(page))


def mend_annotations(file: Pdf, page: Page, layers: Layers) -> None:
    shown = [each for each in _annotations(page) if layers.shows(dictionary(each, "/OC"))]
    form = dictionary(file.Root, "/AcroForm")
    for number, annotation in enumerate(shown):
        if not _has_appearance(annotation):
            _give_appearance(file, annotation)
        if annotation.get("/Subtype") == Name.Widget:
            _make_own_field(annotation, str(number))
            _draw_unicode_value(file, annotation, form)
    page.Annots = Array(map(file.make_indirect, shown))
    # PDFium draws no widget unless the file has a form, which splitting and merging often drop.
    form.Fields = [each for each in page.Annots if each.get("/Subtype") == Name.Widget]
    file.Root.AcroForm = form


def _annotations(page: Page) -> list[Any]:
    return [each for each in items(page.get("/Annots")) if isinstance(each, Dictionary)]


def _has_appearance(annotation: Any) -> bool:
    return isinstance(dictionary(annotation, "/AP").get("/N"), Stream | Dictionary)


def _flags(parent: Any, key: str) -> int:
    return int(sum(numbers(parent.get(key))))


def _give_appearance(file: Pdf, annotation: Any) -> None:
    """PDFium makes up those of the other kinds itself."""
    kind = str(annotation.get("/Subtype"))
    if _flags(annotation, "/F") & (HIDDEN | NO_VIEW) or len(numbers(annotation.get("/Rect"))) != 4:
        return
    if kind in ("/Line", "/PolyLine", "/Polygon"):
        draw_path(file, annotation)
    elif kind == "/FreeText":
        _make_text_field(annotation, text(annotation.get("/Contents")))
    elif kind == "/Stamp":
        annotation.DA = "/Helv 0 Tf 0.8 0 0 rg"
        annotation.C = []
        _make_text_field(annotation, str(annotation.get("/Name", "/Draft")).lstrip("/").upper())


def _make_text_field(note: Any, words: str) -> None:
    """PDFium wraps a field's lines, whereas it cuts a note's short or leaves them out."""
    style = text(note.get("/DA"))
    size = font[2] if (font := FONT.search(style)) else NOTE_POINTS
    ink = (
        [float(each) for each in colour[0].split()[:-1]] if (colour := COLOUR.search(style)) else []
    )
    ground = numbers(note.get("/C"))
    # pypdf puts the border's colour where the text's belongs, so they may be alike.
    is_legible = colour and ink != ground and (ground or ink != [1, 1, 1])
    note.DA = f"/Helv {size} Tf {colour[0] if colour and is_legible else '0 g'}"
    has_border = numbers(dictionary(note, "/BS").get("/W")) != [0]
    note.MK = Dictionary(BG=ground, BC=(ink or [0]) if has_border else [])
    note.Subtype, note.FT, note.Ff, note.V = Name.Widget, Name.Tx, MULTILINE, words


def _make_own_field(widget: Any, name: str) -> None:
    """PDFium skips a field with no name, and shows one value in all that share a name."""
    parent = dictionary(widget, "/Parent")
    for _ in range(DEEPEST_FIELD):
        for key in INHERITED:
            if key in parent and key not in widget:
                widget[key] = parent[key]
        parent = dictionary(parent, "/Parent")
    if "/Parent" in widget:
        del widget.Parent
    widget.T = name
    is_ticked = widget.get("/FT") == Name.Btn and isinstance(widget.get("/V"), Name)
    if is_ticked and "/AS" not in widget:
        widget.AS = widget.V if widget.V in dictionary(widget, "/AP", "/N") else Name.Off


def _draw_unicode_value(file: Pdf, widget: Any, form: Any) -> None:
    """Where PDFium writes a value itself, it drops the letters that the field's font lacks."""
    if _has_appearance(widget) and form.get("/NeedAppearances") is not True:
        return
    if _flags(widget, "/F") & (HIDDEN | NO_VIEW) or _flags(widget, "/Ff") & PASSWORD:
        return
    value = _shown_value(widget)
    if value.encode("cp1252", "ignore").decode("cp1252") == value:
        return
    font = FONT.search(text(widget.get("/DA")) or text(form.get("/DA")))
    if font and _covers_unicode(dictionary(form, "/DR", "/Font", font[1])):
        return
    points = (float(font[2]) if font else 0) or NOTE_POINTS
    draw_text(file, widget, value, points, wraps=bool(_flags(widget, "/Ff") & MULTILINE))
    widget.Subtype = Name.Stamp  # whose appearance PDFium leaves as it is


def _shown_value(widget: Any) -> str:
    """A choice shows its label."""
    pairs = (items(option) for option in items(widget.get("/Opt")))
    labels = {text(pair[0]): text(pair[-1]) for pair in pairs if pair}
    return "\n".join(labels.get(text(each), text(each)) for each in items(widget.get("/V")))


def _covers_unicode(font: Any) -> bool:
    """A whole embedded font, which the form's maker chose for its language. A subset has a tag."""
    is_subset = "+" in str(font.get("/BaseFont"))
    return font.get("/Subtype") == Name.Type0 and is_embedded(font) and not is_subset
