"""What the last release stored still hits, unless its file is now read otherwise."""

import asyncio
import io
import random

import av
import pytest

from tests.media.test_colours import FROM_HEADER, with_gamma
from tests.media.test_pdf_pages import DAMAGED, MENDED, UNCHANGED
from tests.support import clips
from tests.support.pictures import photo, saved
from tests.support.stack import eventually, running_stack
from tests.support.workers import WorkerProcess
from triptych import TriptychError
from triptych import v1 as pb
from triptych.rpc.calls import calling, open_channel

pytestmark = pytest.mark.system

PAGE = {"page": pb.Page(number=1, dpi=144)}
VIDEO = {"modality": pb.MODALITY_VIDEO, "processor_options": pb.ProcessorOptions(num_frames=2)}
WEBM = clips.video(2, size=(128, 96), container="webm")
KEYFRAME = bytes(next(av.open(io.BytesIO(WEBM)).demux()))
SPOILT = WEBM.replace(KEYFRAME, KEYFRAME[:200] + random.Random(0).randbytes(64) + KEYFRAME[264:])
TWO_PAGES = {"save_all": True, "append_images": [photo("coffee")]}
FILES = {
    "hit": [
        pb.Image(data=saved(photo())),
        pb.Image(data=with_gamma(1)),
        pb.Image(data=saved(photo(), "TIFF", **TWO_PAGES), page=pb.Page(number=2)),
        pb.Image(data=UNCHANGED["a form"], **PAGE),
        pb.Image(data=WEBM, **VIDEO),
    ],
    "miss": [
        pb.Image(data=FROM_HEADER["Display P3"]),
        pb.Image(data=saved(photo(), "TIFF", dpi=(204, 98), **TWO_PAGES), page=pb.Page(number=2)),
        pb.Image(data=MENDED["a field with no form"], **PAGE),
        pb.Image(data=clips.video(2, options={"x264-params": "sar=21/20"}), **VIDEO),
    ],
    "refusal": [
        pb.Image(data=DAMAGED["a hole in a JPEG"][0], **PAGE),
        pb.Image(data=SPOILT, **VIDEO),
    ],
}


async def test_only_an_unchanged_reading_answers_from_the_store(tiny, tmp_path, released):
    model, store = tiny("qwen2_5_vl"), tmp_path / "store"
    images = [image for each in FILES.values() for image in each]
    with WorkerProcess("encoder", model, tmp_path, f"--embedding-store={store}", **released) as old:
        await asyncio.to_thread(old.wait_until_ready)
        async with open_channel(old.server.address) as channel:
            for image in images:
                await pb.EncoderServiceStub(channel).Export(pb.ExportRequest(image=image))
        await eventually(lambda: len(list(store.glob("*.safetensors"))) == len(images))

    async def outcome(image):
        before = stack.encoder.describe().load.tiles_encoded
        try:
            with calling():
                await stack.stub("encoder").Export(pb.ExportRequest(image=image))
        except TriptychError as error:
            return "refusal" if "damaged" in str(error) else error
        return "hit" if stack.encoder.describe().load.tiles_encoded == before else "miss"

    async with running_stack(model, topology="epd", embedding_store=store) as stack:
        for expected, files in FILES.items():
            assert [await outcome(image) for image in files] == [expected] * len(files)
