"""Says which of a PDF's layers, or optional content groups, a viewer shows when it opens it."""

from typing import Any

from pikepdf import Array, Name, Pdf

from triptych.media.pdf.objects import dictionary, items

DEEPEST_EXPRESSION = 32


class Layers:
    """A file's default configuration of layers."""

    def __init__(self, file: Pdf) -> None:
        properties = dictionary(file.Root, "/OCProperties")
        self._default = default = dictionary(properties, "/D")
        off = _groups(default.get("/OFF"))
        if default.get("/BaseState") == Name.OFF:
            shown = _groups(default.get("/ON"))
            off |= {
                n: each for n, each in _groups(properties.get("/OCGs")).items() if n not in shown
            }
        self._off = off

    def misread(self) -> list[Any]:
        """PDFium shows a layer that is off, if it is marked as one for the screen."""
        if items(self._default.get("/AS")):  # which asks viewers to do just that
            return []
        return [each for each in self._off.values() if "/View" in dictionary(each, "/Usage")]

    def mend(self) -> None:
        for group in self.misread():
            del group.Usage

    def shows(self, content: Any) -> bool:
        """For the `OC` entry of an annotation, which PDFium ignores."""
        if content.get("/Type") != Name.OCMD:
            return self._holds(content)
        if isinstance(expression := content.get("/VE"), Array):
            return self._holds(expression)
        states = [self._holds(group) for group in items(content.get("/OCGs"))]
        by_policy = {"/AllOn": all(states), "/AnyOff": not all(states), "/AllOff": not any(states)}
        return not states or by_policy.get(str(content.get("/P")), any(states))

    def _holds(self, expression: Any, depth: int = 0) -> bool:
        if not isinstance(expression, Array) or depth > DEEPEST_EXPRESSION:
            group = dictionary(expression)
            is_for_print = dictionary(group, "/Usage", "/View").get("/ViewState") == Name.OFF
            return not (is_for_print or group.objgen in self._off)
        operator, *operands = items(expression)
        states = [self._holds(each, depth + 1) for each in operands]
        return {"/And": all(states), "/Not": not any(states)}.get(str(operator), any(states))


def _groups(array: Any) -> dict[tuple[int, int], Any]:
    groups = map(dictionary, items(array))
    return {group.objgen: group for group in groups if group.is_indirect}
