"""Embeddings in place of an image."""

import base64
import io
import json

import pytest
import torch
from safetensors.torch import load, save

from tests.support.checkpoints import FAMILIES
from tests.support.pictures import data_url, photo
from tests.support.stack import refused, running_stack
from triptych import TriptychError
from triptych import v1 as pb
from triptych.errors import InvalidRequest
from triptych.models.checkpoint import Checkpoint
from triptych.multimodal.embeddings import read_embedding_file

WIDE, TALL = photo("chelsea", (200, 90)), photo("rocket", (70, 180))
GREEDY = {"temperature": 0, "max_tokens": 16}


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_file_gives_the_same_answer_as_its_image(tiny, family):
    async with running_stack(tiny(family)) as stack:
        for detail in ("auto", "low"):
            file = await stack.client.embed(WIDE, detail)
            plain = await stack.client.generate("Hi", images=[WIDE, TALL], detail=detail, **GREEDY)
            mixed = await stack.client.generate("Hi", images=[file, TALL], detail=detail, **GREEDY)
            assert (mixed.token_ids, mixed.usage) == (plain.token_ids, plain.usage)
        tiles = stack.encoder.describe().load.tiles_encoded
        await stack.client.generate("Hi", images=[file], max_tokens=1)
        assert stack.encoder.describe().load.tiles_encoded == tiles
        await stack.assert_nothing_held()


async def test_over_http(stack):
    async def answer(part):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]
        response = await stack.http.post(
            "/v1/chat/completions", json={"messages": messages} | GREEDY
        )
        return response.json().get("choices") or response.json()["error"]["message"]

    def embeds(data):
        return {"type": "image_embeds", "image_embeds": base64.b64encode(data).decode()}

    image = {"type": "image_url", "image_url": {"url": data_url(WIDE)}}
    file = (await stack.http.post("/embed", json=image)).content
    assert await answer(embeds(file)) == await answer(image)
    torch.save(load(file), pickled := io.BytesIO())
    assert "must be safetensors" in await answer(embeds(pickled.getvalue()))


def qwen_file(metadata=None, **changes):
    tensors = {"embeddings": torch.ones(6, 64), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    return save({k: v for k, v in (tensors | changes).items() if v is not None}, metadata)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_format_version_1_opens(tiny, dtype):
    values = torch.randn(6, 64).to(dtype)
    data = qwen_file({"triptych_format": "1", "weights_digest": "abc"}, embeddings=values)
    file = read_embedding_file(data, Checkpoint(tiny("qwen2_5_vl")).family)
    assert torch.equal(torch.from_numpy(file.rows), values.float())
    assert (file.placeholders.grid.width_patches, file.weights_digest) == (6, "abc")


def test_the_weights_digest_that_files_hold_never_changes(tiny, tmp_path):
    (tmp_path / "config.json").symlink_to(f"{tiny('llava')}/config.json")
    header = json.dumps({"w": {"dtype": "U8", "shape": [5000], "data_offsets": [0, 5000]}}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes(range(250)) * 20
    (tmp_path / "model.safetensors").write_bytes(content)
    assert Checkpoint(str(tmp_path)).weights_digest == "f8fe91ba00143895ab8a1c1af9ceb8df"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (qwen_file()[:-1], "not a whole safetensors"),
        (qwen_file(image_grid_thw=None), "needs the tensors"),
        (qwen_file(deepstack=torch.ones(6, 2, 64)), "needs the tensors"),
        (qwen_file(embeddings=torch.ones(6, 65)), "[rows, 64]"),
        (qwen_file(embeddings=torch.tensor(1.0)), "[rows, 64]"),
        (qwen_file(embeddings=torch.ones(6, 64, dtype=torch.int32)), "not I32"),
        (qwen_file(embeddings=torch.full((6, 64), torch.nan, dtype=torch.bfloat16)), "not finite"),
        (qwen_file(embeddings=torch.ones(0, 64)), "has 0 rows"),
        (qwen_file(image_grid_thw=torch.tensor([1, 4, 8])), "has 6 rows and"),
        (qwen_file(image_grid_thw=torch.tensor([1, -4, -6])), "has 6 rows and"),
        (qwen_file(image_grid_thw=torch.tensor([1, 3, 8])), "has 6 rows and"),
        (qwen_file(image_grid_thw=torch.ones(3)), "one image's grid"),
        (qwen_file({"weights_digest": "abc"}), "other weights"),
        (qwen_file({"triptych_format": "2"}), "later Triptych"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_file_is_refused_by_gateway_and_encoder(stack, data, cause):
    with pytest.raises(TriptychError) as raised:
        await stack.client.generate("Hi", images=[WIDE, data])
    assert (raised.value.code, "image 2: " in str(raised.value)) == ("INVALID_ARGUMENT", True)
    with refused("INVALID_ARGUMENT", cause):
        await stack.stub("encoder").Encode(pb.EncodeRequest(images=[pb.Image(data=data)]))


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llava", {}),
        ("smolvlm", {"tile_grid": torch.tensor([2**31, 2**31])}),
        ("mistral3", {"token_grid": torch.tensor([-2, -4])}),
        ("mistral3", {"token_grid": torch.tensor([3, 3])}),
    ],
)
def test_rows_that_no_image_gives_are_refused(tiny, family, more):
    data = save({"embeddings": torch.ones(8, 64), **more})
    with pytest.raises(InvalidRequest, match="has 8 rows"):
        read_embedding_file(data, Checkpoint(tiny(family)).family)
