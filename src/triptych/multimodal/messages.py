"""Finds the files in a caller's request, and carries their items on to an encoder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.media.sources import Attachment, modality_of
from triptych.multimodal.item import MediaFile, MediaItem
from triptych.multimodal.processor import MediaProcessor
from triptych.multimodal.resolution import Resolution
from triptych.protocol.processor_options import sampling_options
from triptych.settings import DEFAULT_PDF_DPI, MOST_PDF_DPI, FrontSettings

# Unless a request sets a rate, its videos get this share of the context, or of an encoder's pool.
VIDEO_SHARE = 0.75
USUAL_POOL_TOKENS = 32768


def files_for_gateway(
    sources: Sequence[Attachment],
    options: pb.ProcessorOptions,
    default: Resolution,
    settings: FrontSettings,
    context_tokens: int,
) -> list[MediaFile]:
    resolution = default.overridden(options)
    is_low = settings.image_detail == "low"
    default_detail = pb.IMAGE_DETAIL_LOW if is_low else pb.IMAGE_DETAIL_UNSPECIFIED
    video_tokens = None
    if not sampling_options(options):  # or the caller gets the rate that it chose, or an error
        videos = sum(isinstance(source, pb.Video) for source in sources) or 1
        video_tokens = int(min(context_tokens, USUAL_POOL_TOKENS) * VIDEO_SHARE / videos)
    return [
        MediaFile(
            source,
            attachment,
            _detail_of(source, default_detail),
            resolution,
            _chosen_pages(source),
            _dpi_of(source) or settings.pdf_dpi,
            modality_of(source),
            no_store=isinstance(source, pb.Image) and source.no_store,
            most_tokens=video_tokens,
        )
        for attachment, source in enumerate(sources)
    ]


def add_items(request: pb.EncodeRequest, items: Iterable[MediaItem]) -> list[MediaProcessor]:
    """Put items in a request to an encoder. Returns its files, each once for all of its items."""
    files: list[MediaProcessor] = []
    file_indices: dict[int, int] = {}  # by attachment
    for item in items:
        if item.attachment not in file_indices:
            file_indices[item.attachment] = len(files)
            files.append(item.processor)
        request.image_indices.append(item.attachment)
        request.images.append(item.message)
        image = request.images[-1]
        image.file_index = file_indices[item.attachment]
        image.no_store = item.processor.file.no_store
    return files


def only_item(items: Sequence[MediaItem]) -> MediaItem:
    """What one embedding file can hold."""
    if len(items) > 1 and items[0].is_page:
        raise InvalidRequest(f"it has {len(items)} pages, but an embedding file holds one image")
    if len(items) > 1:
        raise InvalidRequest(
            "an embedding file holds frames or audio; set use_audio_in_video to false"
        )
    return items[0]


def span_attributes(items: Sequence[MediaItem]) -> dict[str, int]:
    found = [item.placeholders for item in items]
    counts = Counter(each.modality for each in found)
    return {
        "triptych.images": counts[pb.MODALITY_UNSPECIFIED],
        "triptych.videos": counts[pb.MODALITY_VIDEO],
        "triptych.video_frames": sum(len(each.video.indices) for each in found if each.video),
        "triptych.sounds": counts[pb.MODALITY_AUDIO],
    }


def files_for_encoder(
    request: pb.EncodeRequest, files: list[bytes], resolution: Resolution
) -> list[MediaFile]:
    """Neighbouring pages of a file that are read alike are one entry, so that it is opened once."""
    if not request.images:
        raise InvalidRequest("images is empty")
    for name in ("layouts", "tiles", "image_indices"):
        if len(getattr(request, name)) not in (0, len(request.images)):
            raise InvalidRequest(f"{name} must be empty or have one entry for each image")
    wanted = []
    for _, run in groupby(enumerate(request.images), key=_what_pages_share):
        (index, first), *rest = run
        if first.HasField("file_index") and first.file_index >= len(files):
            raise InvalidRequest(f"file_index {first.file_index} is not among the files")
        images = [first, *(image for _, image in rest)]
        wanted.append(
            MediaFile(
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


def _detail_of(
    source: Attachment, default: "pb.ImageDetail.ValueType"
) -> "pb.ImageDetail.ValueType":
    if isinstance(source, pb.Video | pb.Audio):
        return pb.IMAGE_DETAIL_UNSPECIFIED
    return source.detail or default


def _dpi_of(source: Attachment) -> int:
    dpi = source.dpi if isinstance(source, pb.Document) else 0
    if dpi > MOST_PDF_DPI:
        raise InvalidRequest(f"a document's dpi must be at most {MOST_PDF_DPI}, not {dpi}")
    return dpi


def _chosen_pages(source: Attachment) -> str:
    if isinstance(source, pb.Document):
        return source.pages
    if not isinstance(source, pb.Image):
        return ""
    if source.modality:
        raise InvalidRequest("an image's modality is for encoders; give the gateway video or audio")
    if source.HasField("page") or source.HasField("processor_options"):
        raise InvalidRequest(
            "an image's page and processor_options are for encoders; give the gateway a document "
            "with pages, and mm_processor_kwargs"
        )
    return ""
