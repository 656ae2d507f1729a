"""A page's text layer, as running text."""

import re
import unicodedata
from contextlib import closing

import pypdfium2

LIGATURES = re.compile("[\ufb00-\ufb06]")
# PDFium puts one of the first two in place of a hyphen that ends a line, and joins the halves.
UNPRINTED = re.compile("[\x02\ufffe\x00\xad]")
NARROWEST_COLUMN, WIDEST_COLUMN = 40, 100  # in characters
FULL_LINE = 0.75  # of its column, which its neighbours measure
CLOSINGS = (".", ":", *"0123456789")  # a table's row often ends with a number


def page_text(page: pypdfium2.PdfPage, most_characters: int) -> str:
    """Its lines, with ligatures spelt out and hyphenated words whole."""
    with closing(page.get_textpage()) as layer:
        count = min(layer.count_chars(), most_characters)
        text = layer.get_text_range(count=count) if count > 0 else ""
    text = LIGATURES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return "\n".join(line.strip() for line in UNPRINTED.sub("", text).splitlines())


def as_paragraphs(text: str) -> str:
    """Joins the lines that seem to have ended only because they were full."""
    lines = text.split("\n")
    pieces = []
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        width = min(max(len(before), len(after), NARROWEST_COLUMN), WIDEST_COLUMN)
        is_full = len(line) >= FULL_LINE * width
        is_running = after[:1].islower() or (is_full and not line.endswith(CLOSINGS))
        pieces += [line, " " if is_running else "\n"]
    return "".join(pieces).strip()
