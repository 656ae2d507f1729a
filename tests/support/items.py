"""Stands in for a file that has been measured. It needs no torch."""

from types import SimpleNamespace

from triptych import v1 as pb
from triptych.multimodal.item import MediaItem


def measured_item(attachment, placeholders):
    processor = SimpleNamespace(file=SimpleNamespace(attachment=attachment))
    return MediaItem(processor, pb.Image(), placeholders, key="")
