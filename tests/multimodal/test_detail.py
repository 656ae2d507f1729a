"""A request's detail, and the gateway's --image-detail."""

import hashlib

from safetensors.numpy import load

from tests.support.pictures import data_url, photo, saved
from tests.support.stack import WORKERS, running_stack
from triptych import message
from triptych import v1 as pb

PICTURE = photo(size=(600, 600))


async def test_a_request_for_high_detail_gets_it_from_a_gateway_whose_default_is_low(stack):
    async def over_grpc(served, detail):
        answer = await served.client.generate("Hi", images=[PICTURE], detail=detail, max_tokens=1)
        return answer.usage.prompt_tokens

    async def over_http(served, detail):
        image = {"type": "image_url", "image_url": {"url": data_url(PICTURE), "detail": detail}}
        request = {"messages": [{"role": "user", "content": [image, "Hi"]}], "max_tokens": 1}
        response = await served.http.post("/v1/chat/completions", json=request)
        return response.json()["usage"]["prompt_tokens"]

    full, low = await over_grpc(stack, "auto"), await over_grpc(stack, "low")
    assert low < full
    workers = {role: getattr(stack, role) for role in WORKERS}
    async with running_stack(stack.model, running=workers, image_detail="low") as frugal:
        assert [await over_grpc(frugal, detail) for detail in ("high", "auto")] == [full, low]
        details = ("high", "original", "auto", None)
        assert [await over_http(frugal, detail) for detail in details] == [full, full, low, low]
        files = [await frugal.client.embed(PICTURE, detail) for detail in ("high", "auto")]
        high_rows, low_rows = (len(load(file)["embeddings"]) for file in files)
        assert high_rows - low_rows == full - low


async def test_high_detail_has_the_key_that_the_default_always_had(stack):
    data = saved(PICTURE)
    request = pb.PrepareRequest(messages=[message("user", "Hi", [data], "high")])
    [layout] = (await stack.stub("gateway").Prepare(request)).prompt.images
    assert layout.key == hashlib.sha256(b"\0" + data).hexdigest()
    encode = pb.EncodeRequest(images=[request.messages[0].parts[0].image], holder_id="high")
    [image] = (await stack.stub("encoder").Encode(encode)).images
    await stack.stub("encoder", "Transfer").Release(pb.ReleaseRequest(holder_id="high"))
    assert image.segments[0].ticket.embedding.image_key == layout.key
