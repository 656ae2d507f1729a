"""Images of awkward and of mixed sizes, in the gateway and in the encoder, for every family."""

import asyncio
import json
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.checkpoints import FAMILIES
from tests.support.pictures import photo
from tests.support.reference import reference_for
from tests.support.stack import eventually, paused, running_stack
from triptych import message
from triptych.models.checkpoint import Checkpoint

SIZES = [(1, 1), (3, 2), (2, 3), (27, 29), (199, 1), (1, 201), (5, 700), (4000, 1), (3000, 16)]
PROMPTS = [*([size] for size in SIZES), [(200, 90), (70, 180), (30, 30)]]
# Prints each checkpoint's token ids for each list of sizes, or null where it refuses an image.
WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = sys.modules["torchvision"] = None
from triptych import message
from triptych.errors import InvalidRequest
from tests.support.items import measured_item
from triptych.models.checkpoint import Checkpoint
from triptych_gateway.inputs.prompt import PromptBuilder

def token_ids(checkpoint, sizes):
    try:
        expansions = [checkpoint.family.images.expand(*size, False) for size in sizes]
    except InvalidRequest:
        return None
    images = [measured_item(at, each) for at, each in enumerate(expansions)]
    messages = [message("user", "Hi", [b"image"] * len(sizes))]
    return list(PromptBuilder(checkpoint).build(messages, images).token_ids)

folders, prompts = json.load(sys.stdin)
checkpoints = {folder: Checkpoint(folder) for folder in folders}
json.dump({f: [token_ids(c, each) for each in prompts] for f, c in checkpoints.items()}, sys.stdout)
"""


@pytest.fixture(scope="module")
def prompts_without_torch(tiny):
    request = json.dumps([[tiny(family) for family in FAMILIES], PROMPTS]).encode()
    return json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], input=request))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gateway_without_torch_writes_the_processors_prompts(tiny, prompts_without_torch, family):
    def stock_token_ids(sizes):
        messages = [message("user", "Hi", [Image.new("RGB", size) for size in sizes])]
        try:
            inputs = reference_for(tiny(family)).inputs(messages)
        except (ValueError, RuntimeError):
            return None
        is_dropped = family == "lighton_ocr" and inputs["image_sizes"].min() < 28
        return None if is_dropped else inputs["input_ids"][0].tolist()

    for sizes, token_ids in zip(PROMPTS, prompts_without_torch[tiny(family)], strict=True):
        assert token_ids == stock_token_ids(sizes), sizes


@pytest.mark.parametrize("family", ["paddleocr_vl", "glm_ocr", "internvl", "mistral3"])
async def test_images_of_different_sizes_share_an_encoder_batch(tiny, family):
    sizes = [(64, 64), (300, 40), (40, 300), (150, 110)]
    requests = [[message("user", "What?", [photo(size=size)])] for size in sizes]
    async with running_stack(tiny(family), encoder={"max_batch_tokens": 1024}) as stack:
        with paused(stack.encoder.device.thread):
            answering = asyncio.gather(
                *(stack.client.generate(each, temperature=0, max_tokens=12) for each in requests)
            )
            await eventually(lambda: len(stack.encoder.leases) >= len(sizes))
        answers = await answering
        assert stack.encoder.describe().load.batches <= 2
    for answer, messages in zip(answers, requests, strict=True):
        reference_for(tiny(family)).assert_parity(answer, messages, 12)


async def test_an_image_of_one_token_is_encoded_by_itself(tiny):
    """The stock model reads such an image only beside another."""
    dot, other = photo(size=(20, 20)), photo("rocket", (60, 60))
    messages = [message("user", "What?", [dot, other])]
    async with running_stack(tiny("mistral3")) as stack:
        await stack.client.generate("What?", images=[dot], max_tokens=1)
        answer = await stack.client.generate(messages, temperature=0, max_tokens=12)
        assert stack.encoder.describe().load.tiles_encoded == 2
    reference_for(tiny("mistral3")).assert_parity(answer, messages, 12)


@pytest.mark.parametrize("max_pixels", [100, 10**6])
def test_the_largest_image_of_a_family_with_a_budget_of_tiles_is_not_square(tiny, max_pixels):
    family = Checkpoint(tiny("internvl")).family
    width, height = family.images.largest_size(max_pixels)
    assert width * height <= max_pixels
    assert family.images.expand(width, height, low_detail=False).tiles == 12 + 1
    assert family.images.expand(1000, 1000, low_detail=False).tiles == 9 + 1


async def test_images_with_different_budgets_share_an_encoder_batch(tiny):
    details = [("high", 140), ("low", 70), ("high", 140), ("low", 70)]
    requests = [
        [message("user", "What?", [photo(size=(90 + at, 60))], detail=detail)]
        for at, (detail, _) in enumerate(details)
    ]
    async with running_stack(tiny("gemma4"), encoder={"max_batch_tokens": 1024}) as stack:
        with paused(stack.encoder.device.thread):
            answering = asyncio.gather(
                *(stack.client.generate(each, temperature=0, max_tokens=12) for each in requests)
            )
            await eventually(lambda: len(stack.encoder.leases) >= len(requests))
        answers = await answering
        assert stack.encoder.describe().load.batches <= 2
    for answer, messages, (_, budget) in zip(answers, requests, details, strict=True):
        reference_for(stack.model).assert_parity(answer, messages, 12, {"max_soft_tokens": budget})
