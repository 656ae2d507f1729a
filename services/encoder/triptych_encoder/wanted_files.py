"""Reads what an `EncodeRequest` wants of each of its files."""

from itertools import groupby

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.loader import WantedFile
from triptych.media.resolution import Resolution
from triptych.settings import DEFAULT_PDF_DPI


def wanted_files(request: pb.EncodeRequest, resolution: Resolution) -> list[WantedFile]:
    """Neighbouring pages of a file that are read alike are one entry, so that it is opened once."""
    if not request.images:
        raise InvalidRequest("images is empty")
    for name in ("layouts", "tiles", "image_indices"):
        if len(getattr(request, name)) not in (0, len(request.images)):
            raise InvalidRequest(f"{name} must be empty or have one entry for each image")
    files = list(request.files)  # each access would copy the file
    wanted = []
    for _, run in groupby(enumerate(request.images), key=_what_pages_share):
        (index, first), *rest = run
        if first.HasField("file_index") and first.file_index >= len(files):
            raise InvalidRequest(f"file_index {first.file_index} is not among the files")
        images = [first, *(image for _, image in rest)]
        wanted.append(
            WantedFile(
                source=files[first.file_index] if first.HasField("file_index") else first,
                attachment=request.image_indices[index] if request.image_indices else index,
                detail=first.detail,
                resolution=resolution.overridden(first.processor_options),
                pages=",".join(str(each.page.number) for each in images if each.HasField("page")),
                dpi=first.page.dpi or DEFAULT_PDF_DPI,
                modality=first.modality,
                no_store=first.no_store,
            )
        )
    return wanted


def _what_pages_share(numbered: tuple[int, pb.Image]) -> object:
    index, image = numbered
    if not image.HasField("file_index") or not image.HasField("page"):
        return index
    return image.file_index, image.modality, image.detail, image.page.dpi, image.processor_options
