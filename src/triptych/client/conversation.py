"""What a client sends and gets back, as Python values."""

import copy
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypedDict

from triptych import v1 as pb
from triptych.protocol.names import finish_name
from triptych.protocol.processor_options import read_processor_options

if TYPE_CHECKING:
    from PIL.Image import Exif, Image

ImageInput: TypeAlias = "str | os.PathLike[str] | bytes | Image | pb.Image"
FileInput: TypeAlias = str | os.PathLike[str] | bytes | pb.Document
MediaInput: TypeAlias = str | os.PathLike[str] | bytes
Conversation: TypeAlias = str | Sequence[pb.Message]
Detail = Literal["auto", "low", "high"]
DETAILS = {
    "auto": pb.IMAGE_DETAIL_UNSPECIFIED,
    "low": pb.IMAGE_DETAIL_LOW,
    "high": pb.IMAGE_DETAIL_HIGH,
}
FORMATS = ("json_object", "json_schema", "regex", "choices")
MESSAGE_OPTIONS = ("images", "files", "videos", "audios", "detail")
# The options that are fields of the request itself, as they are given.
REQUEST_FIELDS = (
    "model",
    "n",
    "cache_salt",
    "tools",
    "parallel_tool_calls",
    "separate_reasoning",
    "reasoning_effort",
    "thinking_token_budget",
    "continue_final_message",
    "add_generation_prompt",
    "skip_special_tokens",
    "repetition_detection",
    "field_confidence",
)


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`.

    `images`, `files`, `videos`, `audios` and `detail` go with a prompt that is given as text.
    docs/reference/api.md describes the rest.
    """

    images: Iterable[ImageInput]
    files: Iterable[FileInput]
    videos: Iterable[MediaInput]
    audios: Iterable[MediaInput]
    detail: Detail
    mm_processor_kwargs: Mapping[str, Any] | None
    model: str | None
    cache_salt: str | None
    request_id: str | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    max_tokens: int | None
    min_tokens: int | None
    ignore_eos: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    raw: bool | None  # the prompt is a text to carry on, with no chat template
    no_repeat_ngram_size: int | None
    repetition_detection: dict[str, int] | None
    prediction: str | None
    field_confidence: bool | None
    json_object: bool | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    tools: Sequence[pb.Tool] | None
    tool_choice: Literal["auto", "none", "required"] | pb.Tool | None
    parallel_tool_calls: bool | None
    separate_reasoning: bool | None
    reasoning_effort: str | None
    thinking_token_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    skip_special_tokens: bool | None


@dataclass(frozen=True)
class Answer:
    """A finished answer, with its tokens and the request's usage and timings."""

    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", "repetition" or "tool_calls"
    usage: pb.Usage  # of the whole request
    timings: pb.Timings
    tokens: list[pb.Token] = field(default_factory=list, repr=False)  # with any logprobs
    others: list["Answer"] = field(default_factory=list)  # with `n`, the answers after this one
    reasoning: str = ""
    tool_calls: list[pb.ToolCall] = field(default_factory=list)
    system_fingerprint: str = ""  # names the weights and the gateway's defaults
    request_id: str = ""  # finds it in the server's logs and traces
    field_confidence: dict[str, float] = field(default_factory=dict)  # by JSON pointer
    prompt_tokens: list[pb.Token] = field(default_factory=list, repr=False)  # with prompt_logprobs

    @classmethod
    def join(cls, responses: Sequence[pb.GenerateResponse]) -> Self:
        """Put a whole stream's responses together."""
        choices: dict[int, list[pb.GenerateResponse]] = {}
        for response in responses:
            choices.setdefault(response.choice_index, []).append(response)
        first, *others = (
            cls._from_choice(choices[index], responses[-1]) for index in sorted(choices)
        )
        first.others.extend(others)
        return first

    @classmethod
    def _from_choice(cls, responses: list[pb.GenerateResponse], last: pb.GenerateResponse) -> Self:
        tokens = [token for response in responses for token in response.tokens]
        return cls(
            text="".join(response.text for response in responses),
            token_ids=[token.id for token in tokens],
            finish_reason=finish_name(responses[-1].finish_reason),
            usage=last.usage,
            timings=last.timings,
            tokens=tokens,
            reasoning="".join(response.reasoning for response in responses),
            tool_calls=[call for response in responses for call in response.tool_calls],
            system_fingerprint=last.system_fingerprint,
            request_id=last.request_id,
            field_confidence=dict(responses[-1].field_confidence),
            prompt_tokens=list(responses[0].prompt_tokens),
        )

    def to_message(self) -> pb.Message:
        """The answer as the assistant's turn, for a conversation that goes on."""
        return pb.Message(
            role=pb.ROLE_ASSISTANT,
            parts=[pb.Part(text=self.text)],
            reasoning=self.reasoning,
            tool_calls=self.tool_calls,
        )


def message(
    role: Literal["system", "developer", "user", "assistant"],
    text: str,
    images: Iterable[ImageInput] = (),
    detail: Detail = "auto",
    files: Iterable[FileInput] = (),
    videos: Iterable[MediaInput] = (),
    audios: Iterable[MediaInput] = (),
) -> pb.Message:
    """One turn of a conversation, with its files, images, videos and audio before its text."""
    parts = _parts(text, images, detail, files, videos, audios)
    return pb.Message(role=pb.Role.Value(f"ROLE_{role.upper()}"), parts=parts)


def read_message(given: pb.Message | Mapping[str, Any]) -> pb.Message:
    """Takes OpenAI's form too, with text and `image_url` parts."""
    if isinstance(given, pb.Message):
        return given
    if others := given.keys() - {"role", "content"}:
        raise TypeError(f"a message as a dict cannot have {min(others)!r}; see message()")
    content = given["content"]
    parts = [{"text": content}] if isinstance(content, str) else content
    return pb.Message(
        role=pb.Role.Value(f"ROLE_{given['role'].upper()}"), parts=map(_read_part, parts)
    )


def _read_part(part: Mapping[str, Any]) -> pb.Part:
    match part:
        case {"text": str(text)}:
            return pb.Part(text=text)
        case {"image_url": {"url": str(url)} as image}:
            return pb.Part(image=pb.Image(url=url, detail=_detail(image.get("detail", "auto"))))
    raise TypeError("a part as a dict must be a text or an image_url; see message()")


def document(
    file: str | os.PathLike[str] | bytes, pages: str = "", dpi: int = 0, text_layer: bool = False
) -> pb.Document:
    """Some pages of a PDF or a TIFF, such as "2-3", to give among `files`."""
    return pb.Document(pages=pages, dpi=dpi, text_layer=text_layer, **_source(file))


def tool(
    name: str,
    description: str = "",
    parameters: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> pb.Tool:
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""
    schema = json.dumps(parameters) if parameters else ""
    return pb.Tool(name=name, description=description, parameters=schema, strict=strict)


def tool_result(
    call: pb.ToolCall,
    text: str,
    images: Iterable[ImageInput] = (),
    detail: Detail = "auto",
    files: Iterable[FileInput] = (),
    videos: Iterable[MediaInput] = (),
    audios: Iterable[MediaInput] = (),
) -> pb.Message:
    """The message that answers one of the model's calls."""
    parts = _parts(text, images, detail, files, videos, audios)
    return pb.Message(role=pb.ROLE_TOOL, tool_call_id=call.id, parts=parts)


def _parts(
    text: str,
    images: Iterable[ImageInput],
    detail: Detail,
    files: Iterable[FileInput],
    videos: Iterable[MediaInput],
    audios: Iterable[MediaInput],
) -> list[pb.Part]:
    lists = {"images": images, "files": files, "videos": videos, "audios": audios}
    for name, given in lists.items():
        if isinstance(given, str | bytes | os.PathLike):
            raise TypeError(f"{name} must be a list")
    return [
        *(_document_part(file, detail) for file in files),
        *(pb.Part(image=image_message(image, detail)) for image in images),
        *(pb.Part(video=pb.Video(**_source(video))) for video in videos),
        *(pb.Part(audio=pb.Audio(**_source(audio))) for audio in audios),
        pb.Part(text=text),
    ]


def _document_part(file: FileInput, detail: Detail) -> pb.Part:
    part = pb.Part(document=file if isinstance(file, pb.Document) else document(file))
    part.document.detail = part.document.detail or _detail(detail)
    return part


def image_message(image: ImageInput, detail: Detail) -> pb.Image:
    result = _image(image)
    result.detail = result.detail or _detail(detail)
    return result


def _detail(detail: Detail) -> "pb.ImageDetail.ValueType":
    if detail not in DETAILS:
        raise ValueError(f"detail must be auto, low or high, not {detail!r}")
    return DETAILS[detail]


def embed_request(
    image: ImageInput, detail: Detail, mm_processor_kwargs: Mapping[str, Any] | None
) -> pb.EmbedRequest:
    options = read_processor_options(mm_processor_kwargs)
    return pb.EmbedRequest(image=image_message(image, detail), mm_processor_kwargs=options)


def embed_video_request(
    video: MediaInput, mm_processor_kwargs: Mapping[str, Any] | None
) -> pb.EmbedRequest:
    options = read_processor_options(mm_processor_kwargs)
    return pb.EmbedRequest(video=pb.Video(**_source(video)), mm_processor_kwargs=options)


def embed_audio_request(audio: MediaInput) -> pb.EmbedRequest:
    return pb.EmbedRequest(audio=pb.Audio(**_source(audio)))


def generate_request(prompt: Conversation, options: Options) -> pb.GenerateRequest:
    rest: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    raw_prompt = None
    if rest.pop("raw", False):
        if not isinstance(prompt, str) or rest.keys() & MESSAGE_OPTIONS:
            raise TypeError("a raw prompt is a text alone")
        raw_prompt, prompt = pb.RawPrompt(text=prompt), []
    elif isinstance(prompt, str):
        attached = {name: rest.pop(name) for name in MESSAGE_OPTIONS if name in rest}
        prompt = [message("user", prompt, **attached)]
    elif rest.keys() & MESSAGE_OPTIONS:
        raise TypeError(
            "in a conversation, give files, images, videos, audio and detail to message()"
        )
    fields = {name: rest.pop(name) for name in REQUEST_FIELDS if name in rest}
    fields["reasoning_in_text"] = fields.get("separate_reasoning") is False
    if choice := rest.pop("tool_choice", None):
        fields["tool_choice"] = _tool_choice(choice)
    if variables := rest.pop("chat_template_kwargs", None):
        fields["chat_template_kwargs"] = json.dumps(variables)
    if processor_options := rest.pop("mm_processor_kwargs", None):
        fields["mm_processor_kwargs"] = read_processor_options(processor_options)
    stop = rest.pop("stop", ())
    output = _output_format({name: rest.pop(name) for name in FORMATS if name in rest})
    return pb.GenerateRequest(
        messages=prompt,
        raw_prompt=raw_prompt,
        sampling=pb.Sampling(format=output, **rest),
        stop=[stop] if isinstance(stop, str) else stop,
        **fields,
    )


def _tool_choice(choice: str | pb.Tool) -> pb.ToolChoice:
    if isinstance(choice, pb.Tool):
        return pb.ToolChoice(function=choice.name)
    if choice not in ("auto", "none", "required"):
        raise ValueError(f"tool_choice must be auto, none, required or a tool, not {choice!r}")
    return pb.ToolChoice(mode=pb.ToolMode.Value(f"TOOL_MODE_{choice.upper()}"))


def _output_format(given: dict[str, Any]) -> pb.OutputFormat | None:
    match [(kind, value) for kind, value in given.items() if value is not False]:
        case []:
            return None
        case [("json_schema", Mapping() as schema)]:
            return pb.OutputFormat(json_schema=json.dumps(schema))
        case [("choices", [*texts])]:
            return pb.OutputFormat(choices=pb.Choices(texts=texts))
        case [(kind, value)]:
            return pb.OutputFormat(**{kind: value})
    raise TypeError(f"give at most one of {', '.join(FORMATS)}")


def is_url(source: str) -> bool:
    """Whether the source is a URL, which the gateway reads. Anything else is a local path."""
    return source.lower().startswith(("data:", "http://", "https://", "file://"))


def _source(file: str | os.PathLike[str] | bytes) -> dict[str, Any]:
    """The field of a message that says where a file is."""
    if isinstance(file, bytes):
        return {"data": file}
    if isinstance(file, str) and is_url(file):
        return {"url": file}
    return {"data": Path(file).expanduser().read_bytes()}


def _image(image: ImageInput) -> pb.Image:
    if isinstance(image, pb.Image):
        return copy.copy(image)
    if isinstance(image, str | os.PathLike | bytes):
        return pb.Image(**_source(image))
    if image.mode == "HSV":  # no file format holds it
        image = image.convert("RGB")
    file = io.BytesIO()
    # Both formats are lossless, and the EXIF keeps a photograph upright.
    fits_png = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    image.save(file, "PNG" if fits_png else "TIFF", exif=_orientation(image), compress_level=1)
    return pb.Image(data=file.getvalue())


def _orientation(image: "Image") -> "Exif":
    """EXIF with the image's orientation alone, since the rest may be too damaged to write."""
    from PIL import ExifTags
    from PIL.Image import Exif

    image.load()  # which turns a TIFF upright, and drops its orientation
    exif = Exif()
    with suppress(Exception):  # it has none, or the block cannot be read
        exif[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
    return exif
