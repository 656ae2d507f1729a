"""Errors keep their class and their details across a real gRPC call."""

import grpc
import pytest
from google.rpc import status_pb2

from triptych import errors
from triptych import v1 as pb
from triptych.rpc.calls import calling, open_channel
from triptych.rpc.server import Server
from triptych.settings import NetworkSettings


class FailingWorker(pb.WorkerServiceServicer):
    error = None

    async def Describe(self, request, context):
        raise self.error


@pytest.fixture(scope="module")
async def served():
    server, worker = Server(NetworkSettings(max_request_bytes=100), None, ""), FailingWorker()
    server.add(worker)
    await server.start(0)
    async with open_channel(server.address) as channel:
        yield worker, pb.WorkerServiceStub(channel)
    await server.stop()


async def received(served, error):
    worker, stub = served
    worker.error = error
    with pytest.raises(errors.TriptychError) as raised, calling("decode", "decode:1"):
        await stub.Describe(pb.DescribeRequest())
    return raised.value


@pytest.mark.parametrize("kind", [errors.TriptychError, *errors.TriptychError.__subclasses__()])
async def test_the_class_and_the_peers_arrive(served, kind):
    error = await received(served, kind("it broke").with_peers("prefill:2"))
    assert (type(error), str(error)) == (kind, "decode: it broke")
    assert error.peer_addresses == ("decode:1", "prefill:2")


async def test_the_text_decides_nothing(served):
    error = await received(served, errors.Overloaded("message larger than max prefill:2"))
    assert (type(error), error.peer_addresses) == (errors.Overloaded, ("decode:1",))


async def test_a_long_message_in_any_script_keeps_its_class(served):
    error = await received(served, errors.InvalidRequest("猫" * 5000))
    assert (type(error), str(error)) == (errors.InvalidRequest, "decode: " + "猫" * 500)


async def test_only_a_failure_of_the_connection_itself_is_called_one(served):
    relayed = await received(served, errors.ConnectionFailed("its peer is gone"))
    assert type(relayed) is errors.Unavailable
    async with open_channel("unix:/nonexistent/triptych") as channel:
        with pytest.raises(errors.ConnectionFailed), calling():
            await pb.WorkerServiceStub(channel).Describe(pb.DescribeRequest())


async def test_a_message_over_the_limit_is_no_full_queue(served):
    with pytest.raises(errors.InvalidRequest, match="--max-request-bytes"), calling():
        await served[1].MeasureLink(pb.MeasureLinkRequest(source_address="x" * 101))


async def test_other_clients_find_the_detail_in_the_standard_trailer(served):
    worker, stub = served
    worker.error = errors.Overloaded("full")
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await stub.Describe(pb.DescribeRequest())
    status = status_pb2.Status.FromString(
        raised.value.trailing_metadata()["grpc-status-details-bin"]
    )
    assert (status.code, status.message) == (8, "full")
    assert status.details[0].Unpack(detail := pb.ErrorDetail())
    assert detail.retry_after_seconds == 2
