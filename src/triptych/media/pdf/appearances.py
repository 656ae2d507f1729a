"""Draws the annotations that describe themselves, but were saved without an appearance."""

import math
from typing import Any

from pikepdf import Dictionary, Name, Pdf
from PIL import Image, ImageDraw, ImageFont

from triptych.errors import InvalidRequest
from triptych.media.pdf.fonts import host_font, no_font_for
from triptych.media.pdf.objects import dictionary, items, numbers

Point = tuple[float, float]

FILL_OPERATORS = {1: "g", 3: "rg", 4: "k"}  # by the number of a colour's components
PIXELS_PER_POINT = 4
MARGIN_POINTS = 2
MOST_TEXT_PIXELS = 2**26


def draw_path(file: Pdf, annotation: Any) -> None:
    """A line, a polyline or a polygon."""
    coordinates = numbers(annotation.get("/L", annotation.get("/Vertices")))
    points = list(zip(coordinates[::2], coordinates[1::2], strict=False))
    if len(points) < 2:
        return
    [width, *_] = numbers(dictionary(annotation, "/BS").get("/W")) or [1]
    fill = _colour(annotation.get("/IC"))
    paint = "S" if annotation.Subtype != Name.Polygon else "b" if fill else "s"
    steps = [f"{width:f} w", _colour(annotation.get("/C")).upper(), fill, _path(points), paint]
    ends = [(points[0], points[1]), (points[-1], points[-2])]
    for style, (tip, tail) in zip(items(annotation.get("/LE")), ends, strict=False):
        if str(style).endswith("Arrow"):
            steps += [_path(_arrowhead(tip, tail, 6 * max(width, 1))), "S"]
    _set_appearance(file, annotation, " ".join(steps), annotation.Rect, Dictionary())


def draw_text(file: Pdf, annotation: Any, words: str, points: float, wraps: bool) -> None:
    """As a stencil, since a font that has the letters would have to be embedded whole."""
    if not (found := host_font(words)):
        raise no_font_for(words)
    left, bottom, right, top = numbers(annotation.Rect)
    size = [max(1, round(abs(side) * PIXELS_PER_POINT)) for side in (right - left, top - bottom)]
    if math.prod(size) > MOST_TEXT_PIXELS:
        raise InvalidRequest("the PDF is damaged: a note or a field is larger than any page")
    margin = MARGIN_POINTS * PIXELS_PER_POINT
    font = ImageFont.truetype(found, min(points * PIXELS_PER_POINT, size[1]))
    stencil = Image.new("1", (size[0], size[1]), 1)
    pen = ImageDraw.Draw(stencil)
    if wraps:
        pen.text((margin, margin), _wrapped(words, font, size[0] - 2 * margin), 0, font)
    else:
        pen.text((margin, size[1] / 2), " ".join(words.split()), 0, font, anchor="lm")
    image = file.make_stream(
        stencil.tobytes(), Subtype=Name.Image, Width=size[0], Height=size[1], ImageMask=True
    )
    resources = Dictionary(XObject=Dictionary(Words=image))
    _set_appearance(file, annotation, "/Words Do", [0, 0, 1, 1], resources)


def _wrapped(words: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    """Breaks at a space where there is one, since some scripts have none."""
    lines = []
    for paragraph in words.splitlines():
        line = ""
        for letter in paragraph:
            if font.getlength(line + letter) > width:
                done, _, line = line.rpartition(" ") if " " in line else (line, "", "")
                lines.append(done)
            line += letter
        lines.append(line)
    return "\n".join(lines)


def _arrowhead(tip: Point, tail: Point, length: float) -> list[Point]:
    angle = math.atan2(tail[1] - tip[1], tail[0] - tip[0])
    one, other = (
        (tip[0] + length * math.cos(angle + turn), tip[1] + length * math.sin(angle + turn))
        for turn in (-math.pi / 6, math.pi / 6)
    )
    return [one, tip, other]


def _path(points: list[Point]) -> str:
    return " ".join(f"{x:f} {y:f} {'l' if index else 'm'}" for index, (x, y) in enumerate(points))


def _colour(value: Any) -> str:
    components = numbers(value)
    operator = FILL_OPERATORS.get(len(components))
    return " ".join([*(f"{each:f}" for each in components), operator]) if operator else ""


def _set_appearance(file: Pdf, annotation: Any, content: str, box: Any, resources: Any) -> None:
    form = file.make_stream(content.encode(), Subtype=Name.Form, BBox=box, Resources=resources)
    annotation.AP = Dictionary(N=form)
