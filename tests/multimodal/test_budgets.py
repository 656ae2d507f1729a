"""What an image may cost, and that the cost is counted before it is paid."""

import asyncio
import base64
import io
import json
import re
import shutil
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from safetensors.numpy import save

from tests.support.checkpoints import FAMILIES
from tests.support.pictures import data_url, photo, read_header, saved
from tests.support.stack import WORKERS, eventually, paused, refused, running_stack
from triptych import TriptychError
from triptych import v1 as pb
from triptych.errors import InvalidRequest, Overloaded
from triptych.media.budgets import COPIES_OF_A_FILE
from triptych.media.image.decoding import load_image
from triptych.models.checkpoint import Checkpoint
from triptych.multimodal.embeddings import MAX_HEADER_BYTES, READING_BYTES_PER_FILE_BYTE
from triptych.multimodal.loader import MediaFile, MediaLoader
from triptych.multimodal.resolution import Resolution
from triptych.rpc.admission import QueueLimit
from triptych.settings import MIB, Limits, MediaSettings


def queue_of(limit):
    return QueueLimit("bytes", "--max-queued-bytes", lambda: limit)


def wanted(family, image, **limits):
    return [MediaFile(image, 0, image.detail, Resolution(family, Limits(**limits)))]


async def load(family, image, **limits):
    with queue_of(2**40).reserve() as memory:
        images = MediaLoader(family, MediaSettings(**limits))
        [loaded] = await images.load(wanted(family, image, **limits), memory)
        return loaded


def edited(model, folder, name, edit):
    shutil.copytree(model, folder)
    content = json.loads((folder / name).read_text())
    edit(content)
    (folder / name).write_text(json.dumps(content))
    return str(folder)


def header_only(size):
    """A PNG that cannot be decoded, so a refusal for its size must have come from its header."""
    data = saved(Image.new("1", size))
    return data[: data.index(b"IDAT") + 6]


async def test_a_thin_image_is_refused_by_the_size_that_it_would_be_resized_to(tiny, tmp_path):
    def to_336(processor):
        processor["image_processor"]["size"] = {"shortest_edge": 336}

    model = edited(tiny("llava"), tmp_path / "model", "processor_config.json", to_336)
    thin = header_only((4000, 1))
    cause = "4000 x 1 pixels to 1344000 x 336, over the limit of 67108864 (--max-image-pixels)"
    async with running_stack(model) as stack:
        with pytest.raises(TriptychError, match=re.escape(cause)):
            await stack.client.generate("Hi", images=[thin])
        with refused("INVALID_ARGUMENT", cause):
            await stack.stub("encoder").Encode(pb.EncodeRequest(images=[pb.Image(data=thin)]))
        assert await stack.client.generate("Hi", images=[photo(size=(400, 20))], max_tokens=1)


async def test_other_ways_in_which_a_processor_enlarges_a_thin_image(tiny, tmp_path):
    def padding(processor):
        processor["image_processor"] |= {
            "image_processor_type": "LlavaImageProcessor",
            "do_pad": True,
        }

    padded = edited(tiny("llava"), tmp_path / "model", "processor_config.json", padding)
    for model, size, cause in [
        (padded, (2000, 20), "to 2000 x 2000"),
        (tiny("llava_next"), (1, 40_000), "to 28 x 40000"),
        (tiny("qwen3_vl"), (4000, 1), "aspect ratio"),
        (tiny("internvl"), (1, 40_000), "to 32 x 40000"),
        (tiny("mistral3"), (4000, 1), "shrink to nothing"),
    ]:
        image = pb.Image(data=header_only(size))
        with pytest.raises(InvalidRequest, match=cause):
            await load(Checkpoint(model).family, image, max_image_pixels=10**6)


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_low_pixel_limit_allows_what_the_model_does_to_every_image(tiny, name):
    side = 28 if name == "lighton_ocr" else 10  # which enlarges nothing to a token's size
    image, family = pb.Image(data=saved(photo(size=(side, side)))), Checkpoint(tiny(name)).family
    assert (await load(family, image, max_image_pixels=side**2)).size == (side, side)


def test_files_that_would_fill_memory_as_they_are_opened():
    side = struct.pack("<HH", 20_000, 20_000)
    restoring_the_background = b"!\xf9\x04\x08\0\0\0\0"
    gif = (
        b"GIF89a" + side + bytes(3) + restoring_the_background + b"," + bytes(4) + side + b"\0\x02"
    )
    chunks = io.BytesIO()
    PngImagePlugin.putchunk(chunks, b"IHDR", struct.pack(">2I5B", 20_000, 20_000, 8, 6, 0, 0, 0))
    PngImagePlugin.putchunk(chunks, b"IDAT", b"")
    png = b"\x89PNG\r\n\x1a\n" + chunks.getvalue()
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 0, 0, 0, 0, 1, 32, len(png), 22) + png
    for data in (gif, icon):
        with pytest.raises(InvalidRequest, match=r"its pixels are over .*--max-image-pixels"):
            read_header(data, Limits())
    with pytest.raises(InvalidRequest, match="a side over the limit of 1000000"):
        read_header(header_only((1_000_001, 1)), Limits())


async def test_images_that_overflow_the_context_are_not_decoded(stack):
    with pytest.raises(TriptychError, match="with its images expanded"):
        await stack.client.generate("Hi", images=[header_only((560, 560))] * 3)


def reset_peak_memory():
    Path("/proc/self/clear_refs").write_text("5")


def resident_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def test_decoding_holds_about_what_the_header_said():
    data = saved(Image.new("RGBA", (4096, 4096)), compress_level=1)
    reset_peak_memory()
    before = resident_bytes("VmRSS")
    load_image(data, Limits())
    counted = read_header(data, Limits()).decoding_bytes
    assert resident_bytes("VmHWM") - before < 1.2 * counted < 10 * 4096**2


def decoding_bytes(item):
    return read_header(item.processor.data, Limits()).decoding_bytes


async def test_copies_and_pixels_count_as_queued_bytes_and_turn_newcomers_away(tiny):
    family = Checkpoint(tiny("llava")).family
    images = MediaLoader(family, MediaSettings())
    queue, image = queue_of(MIB), pb.Image(url=data_url(Image.new("RGBA", (500, 500))))
    with queue.reserve() as first, queue.reserve() as second, queue.reserve() as newcomer:
        [loaded] = await images.load(wanted(family, image), first)
        assert queue.used >= len(image.url) + 4 * len(loaded.processor.data)
        await images.load(wanted(family, image), second)
        files = queue.used
        with await images.context.pixel_memory.take(decoding_bytes(loaded), first):
            assert queue.used - files >= 8 * 500 * 500
            with pytest.raises(Overloaded, match="--max-queued-bytes"):
                await images.load(wanted(family, image), newcomer)
            waiting = asyncio.create_task(images.verify([loaded], second))
            await asyncio.sleep(0.05)
            assert not waiting.done()
        await waiting
        assert queue.used == files


async def test_a_cancelled_decode_stays_counted_until_its_thread_is_done(tiny, monkeypatch):
    family = Checkpoint(tiny("llava")).family
    images = MediaLoader(family, MediaSettings())
    queue, started, resume = queue_of(MIB), threading.Event(), threading.Event()
    monkeypatch.setattr(
        "triptych.multimodal.image.load_image", lambda *file: (started.set(), resume.wait(20))
    )
    with queue.reserve() as memory:
        loaded = await images.load(wanted(family, pb.Image(data=header_only((100, 100)))), memory)
        files = queue.used
        verifying = asyncio.create_task(images.verify(loaded, memory))
        await eventually(started.is_set)
        verifying.cancel()
        await asyncio.sleep(0.05)
        assert queue.used == files + decoding_bytes(loaded[0])
        resume.set()
        await eventually(lambda: verifying.cancelled() and queue.used == files)


async def test_large_pictures_wait_as_files_and_are_decoded_in_turn(stack, monkeypatch):
    at_once = []

    def counting(*arguments):
        at_once.append(small.encoder.stages[0]._queued_bytes.used)
        return load_image(*arguments)

    pictures = [Image.new("RGB", (280, 280), (red, 0, 0)) for red in range(6)]
    limit, workers = 17 * 10**6, {role: getattr(stack, role) for role in WORKERS[1:]}
    async with running_stack(stack.model, running=workers, max_queued_bytes=limit) as small:
        monkeypatch.setattr("triptych.multimodal.image.load_image", counting)
        with paused(small.encoder.device.thread):
            asking = asyncio.create_task(small.client.generate("Hi", images=pictures, max_tokens=1))
            await eventually(lambda: len(at_once) == 5)  # the sixth has no room
            await asyncio.sleep(0.2)
            assert len(at_once) == 5
        assert (await asking).usage.prompt_tokens > 600
        assert len(at_once) == 6  # each once
        await eventually(lambda: small.encoder.stages[0]._queued_bytes.used == 0)
    assert limit / 3 < max(at_once) < limit


def test_the_default_limits_hold_the_largest_embedding_file_of_qwen_7b():
    values = 16384 * 3584
    file_bytes = values * 4 + MAX_HEADER_BYTES  # in float32, as a CPU writes it
    assert file_bytes + 10 * MIB < Limits().max_request_bytes
    in_base64 = (values * 2 + MAX_HEADER_BYTES) * 4 / 3  # in 16 bits, as a GPU does
    assert in_base64 + 10 * MIB < Limits().max_request_bytes
    held = in_base64 + (COPIES_OF_A_FILE + READING_BYTES_PER_FILE_BYTE) * file_bytes
    assert held < Limits().max_queued_bytes


async def test_both_fronts_take_an_embedding_file_that_is_larger_than_any_picture(stack):
    """The tiny model is narrower, but that is checked only after every limit."""
    rows = np.zeros((2400, 3584), np.float32)
    file = save({"embeddings": rows, "image_grid_thw": np.array([1, 96, 100])})
    assert len(file) > Limits().max_image_bytes
    cause = "must have the shape [rows, 64], not [2400, 3584]"
    with pytest.raises(TriptychError, match=re.escape(cause)):
        await stack.client.generate("Hi", images=[file])
    part = b'{"type": "image_embeds", "image_embeds": "%s"}' % base64.b64encode(file)
    body = b'{"messages": [{"role": "user", "content": [%s]}]}' % part
    assert cause in (await stack.http.post("/v1/chat/completions", content=body)).text


async def test_an_embedding_file_is_bounded_by_the_request_and_not_as_a_picture(tiny):
    family = Checkpoint(tiny("llava")).family
    file = save({"embeddings": np.zeros((16, 64), np.float32)})
    for image in (
        pb.Image(data=file),
        pb.Image(url=f"data:;base64,{base64.b64encode(file).decode()}"),
    ):
        assert (await load(family, image, max_image_bytes=100)).placeholders.rows == 16
        with pytest.raises(InvalidRequest, match="--max-request-bytes"):
            await load(family, image, max_request_bytes=len(file) - 1)
