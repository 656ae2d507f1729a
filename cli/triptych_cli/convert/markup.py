"""Turns a model's answer for one page into Markdown."""

import re
from collections.abc import Callable

FENCED = re.compile(r"\s*```(?:markdown|md)\n(.*?)\n?```\s*", re.DOTALL)
TAG = re.compile(r"<[^<>]*>")


def from_markdown(answer: str) -> str:
    """General models like to put the whole of it in a code block."""
    fenced = FENCED.fullmatch(answer)
    return (fenced[1] if fenced else answer).strip()


def from_doctags(answer: str) -> str:
    """Running headers and footers are left out, as docling does, unless they are all there is."""
    from docling_core.types.doc.common.content_layer import ContentLayer
    from docling_core.types.doc.doctags import DocTagsDocument
    from docling_core.types.doc.document import DoclingDocument

    tags = DocTagsDocument.from_doctags_and_image_pairs([answer], None)
    page = DoclingDocument.load_from_doctags(tags)
    text: str = page.export_to_markdown() or page.export_to_markdown(
        included_content_layers=set(ContentLayer)
    )
    if not text and TAG.sub("", answer).strip():
        raise ValueError("it has text outside any element")
    return text


READERS: dict[str, Callable[[str], str]] = {"markdown": from_markdown, "doctags": from_doctags}
