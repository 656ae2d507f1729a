"""PDFs for tests, written by hand so that each can be wrong in one chosen way."""

import base64

import pypdfium2

from tests.support.pictures import saved


def pdf_of(objects, trailer=b""):
    """A PDF whose catalogue is the first of these objects, which are numbered from 1."""
    content, offsets = b"%PDF-1.7\n", []
    for number, body in enumerate(objects, start=1):
        offsets.append(len(content))
        content += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    size = len(objects) + 1
    table = b"".join(b"%010d 00000 n \n" % offset for offset in offsets)
    return (
        content
        + b"xref\n0 %d\n0000000000 65535 f \n%s" % (size, table)
        + b"trailer\n<< /Size %d /Root 1 0 R %s >>\n" % (size, trailer)
        + b"startxref\n%d\n%%%%EOF\n" % len(content)
    )


def stream(content, entries=b""):
    return b"<< /Length %d %s >>\nstream\n%s\nendstream" % (len(content), entries, content)


def text_pdf(*texts, size=(60, 40), catalogue=b"", page=b"", more=(), trailer=b""):
    """One page for each text. The objects in `more` come after two for each page, from 3."""
    kids = b" ".join(b"%d 0 R" % (3 + 2 * index) for index in range(len(texts)))
    font = b"/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalogue,
        b"<< /Type /Pages /Count %d /Kids [%s] /MediaBox [0 0 %g %g] /Resources << %s >> >>"
        % (len(texts), kids, *size, font),
    ]
    for text in texts:
        objects.append(
            b"<< /Type /Page /Parent 2 0 R /Contents %d 0 R %s >>" % (len(objects) + 2, page)
        )
        objects.append(stream(b"BT /F 14 Tf 4 12 Td (%s) Tj ET" % text.encode()))
    return pdf_of([*objects, *more], trailer)


def endless_pdf():
    """One page of forms that each draw the next twenty times, which would take hours to render."""
    form = b"/Subtype /Form /BBox [0 0 60 40] /Resources << /XObject << /X %d 0 R >> >>"
    drawing = b"/X Do " * 20
    return pdf_of(
        [
            b"<< /Type /Catalog /Pages 2 0 R >>",
            b"<< /Type /Pages /Count 1 /Kids [3 0 R] >>",
            b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 60 40] /Contents 4 0 R "
            b"/Resources << /XObject << /X 5 0 R >> >> >>",
            stream(drawing),
            *(stream(drawing, form % (number + 1)) for number in range(5, 13)),
            stream(b"0 0 m 60 40 l S", b"/Subtype /Form /BBox [0 0 60 40]"),
        ]
    )


def rendered(pdf, dpi=144):
    """Each page as a PNG, as a user would make them."""
    return [saved(page.render(scale=dpi / 72).to_pil()) for page in pypdfium2.PdfDocument(pdf)]


def file_part(file, **fields):
    url = "data:application/pdf;base64," + base64.b64encode(file).decode()
    return {"type": "file", "file": {"file_data": url, "filename": "a.pdf", **fields}}


def slow_pdf(fills, label=0):
    """One page of translucent fills, whose rendering takes time in proportion to their number."""
    drawing = b"/G gs " + b"0.%d g 0 0 612 792 re f " % label * fills
    return pdf_of(
        [
            b"<< /Type /Catalog /Pages 2 0 R >>",
            b"<< /Type /Pages /Count 1 /Kids [3 0 R] >>",
            b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R "
            b"/Resources << /ExtGState << /G << /ca 0.5 >> >> >> >>",
            stream(drawing),
        ]
    )
