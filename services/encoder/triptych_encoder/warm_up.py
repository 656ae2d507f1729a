"""Takes one picture through the encoder at start, so that no request's image is the first."""

import logging

from triptych import v1 as pb
from triptych.errors import InvalidRequest, Overloaded
from triptych.media.loader import ImageLoader, WantedFile
from triptych.media.pictures import sample_picture
from triptych.media.resolution import Resolution
from triptych.rpc.admission import QueueLimit
from triptych.runner.vision.tower import VisionTower
from triptych.settings import EncoderSettings
from triptych.workers.worker import Worker
from triptych_encoder.tiler import Tiler, select_units

logger = logging.getLogger(__name__)


async def warm_up_encoder(worker: Worker, settings: EncoderSettings, model: object) -> None:
    """Its tiler and its tower are its own, and have no store, so nothing is counted or kept."""
    family = worker.checkpoint.family
    loader = ImageLoader(family, settings, keep_embeddings=False)
    tiler = Tiler(family, worker.model, store=None)
    tower = VisionTower(model, family, await worker.embedding_pool(settings), save=None)
    file = WantedFile(sample_picture(), 0, pb.IMAGE_DETAIL_LOW, Resolution(family, settings))
    queue = QueueLimit("bytes", "--max-queued-bytes", lambda: settings.max_queued_bytes)
    try:
        with queue.reserve() as memory:
            [image] = await loader.load([file], memory)
        units = select_units(image, tiles=[], salt="")
        [(_, first), *_] = await loader.run(tiler.cut, units, await loader.decoder_for(image))
        await worker.device.run(tower.rehearse, first)
    except (InvalidRequest, Overloaded, ValueError) as error:  # the last is a tower's refusal
        logger.info("no warm-up, since its picture was refused: %s", error)
