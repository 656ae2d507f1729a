"""What one awkward request costs everyone else: the gateway's longest pause, and peak memory.

Run it as `python -m benchmarks.isolation`. It uses a tiny LLaVA with a long context.
"""

import base64
import io
import json
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import grpc
import httpx
import psutil
from PIL import Image

from tests.support import checkpoints
from triptych import v1 as pb
from triptych_cli.supervisor import Supervisor, UpSettings
from triptych_cli.up import running_stack

CONTEXT_TOKENS = 32768
REFUSALS, REPORTS = 1000, 4
PROBE_SECONDS = 0.01
MB = 10**6
CLIENT = httpx.Client(timeout=None, trust_env=False)

# Sends a request that is already serialised, and gives its status.
Sender = Callable[[], str]


def over_http(stack: Supervisor, content: Any, **options: Any) -> Sender:
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | options
    body = json.dumps(request).encode()

    def send() -> str:
        url = f"{stack.url}/v1/chat/completions"
        with CLIENT.stream("POST", url, content=body) as response:
            for _ in response.iter_raw():
                pass
        return str(response.status_code)

    return send


def over_grpc(stack: Supervisor, message: bytes) -> Sender:
    def send() -> str:
        with grpc.insecure_channel(stack.gateway.address) as channel:
            generate: Any = channel.unary_stream("/triptych.v1.GatewayService/Generate")
            try:
                list(generate(message))
            except grpc.RpcError as error:
                return error.code().name
        return "OK"

    return send


def image_part(file: bytes) -> dict[str, Any]:
    url = "data:;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def blank_image(file_format: str, mode: str, width: int, height: int) -> bytes:
    file = io.BytesIO()
    Image.new(mode, (width, height)).save(file, file_format)
    return file.getvalue()


def awkward_requests(stack: Supervisor) -> Iterator[tuple[str, Sender]]:
    http = partial(over_http, stack)
    wordy = {"max_tokens": 500, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    yield "`n: 48`, 500 tokens and 20 logprobs, whole", http("Hi", n=48, **wordy)
    yield "8,000 tokens with `n: 128`", http("word " * 1600, n=128, max_tokens=4)
    costly = r"[a-z ]*[aeiou][a-z ]{24}\d"
    yield "A costly regex with `n: 128`", http("Hi", n=128, max_tokens=64, regex=costly)
    yield "400 kB of text", http("word " * 80_000)
    yield "265 MB of text", http("word " * 53 * MB)
    yield "265 MB of JSON escapes", http("\N{CAT}" * 22 * MB)
    text = pb.Message(role=pb.ROLE_USER, parts=[pb.Part(text="word " * 53 * MB)])
    long_request = pb.GenerateRequest(messages=[text]).SerializeToString()
    yield "265 MB of text over gRPC", over_grpc(stack, long_request)
    yield "A data URL of 265 MB", http([image_part(bytes(199 * MB))])
    yield "A million parts over HTTP", http(["a"] * MB)
    part = pb.GenerateRequest(messages=[pb.Message(parts=[pb.Part(text="a")])])
    yield "Ten million parts over gRPC", over_grpc(stack, part.SerializeToString() * 10 * MB)
    bitmaps = [blank_image("BMP", "RGB", 3300, 3300 + index) for index in range(6)]
    yield "Six images of 33 MB", http([image_part(file) for file in bitmaps])
    yield "A PNG of 400,000 by 1", http([image_part(blank_image("PNG", "L", 400_000, 1))])
    yield "An RGBA PNG of 8192 by 8192", http([image_part(blank_image("PNG", "RGBA", 8192, 8192))])
    escaped = {"type": "image_url", "image_url": {"url": "data:," + "%ff" * 20 * MB}}
    yield "A percent-escaped URL of 60 MB", http([escaped])


def resident_bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)


def measure_pauses(stack: Supervisor) -> None:
    """A health check does no work, so its time is how long the event loop made it wait."""
    services = psutil.Process().children()
    print(
        "| Request | Status | Seconds | Longest pause, s | Peak growth, MB |\n" + "|---" * 5 + "|"
    )
    with ThreadPoolExecutor(1) as thread:
        for name, send in awkward_requests(stack):
            before = peak = resident_bytes(services)
            longest_pause = 0.0
            started = time.perf_counter()
            sending = thread.submit(send)
            while not sending.done():
                pause = CLIENT.get(f"{stack.url}/health").elapsed.total_seconds()
                longest_pause = max(longest_pause, pause)
                peak = max(peak, resident_bytes(services))
                time.sleep(PROBE_SECONDS)
            seconds = time.perf_counter() - started
            figures = f"{seconds:.1f} | {longest_pause:.2f} | {(peak - before) / MB:,.0f}"
            print(f"| {name} | {sending.result()} | {figures} |", flush=True)


def measure_refusals(stack: Supervisor) -> None:
    gateway = psutil.Process(stack.gateway.process.pid)
    file = random.Random(0).randbytes(10 * MB)
    message = pb.Message(role=pb.ROLE_USER, parts=[pb.Part(image=pb.Image(data=file))])
    request = pb.GenerateRequest(model="another", messages=[message])
    senders = {
        "HTTP": over_http(stack, [image_part(file)], model="another"),
        "gRPC": over_grpc(stack, request.SerializeToString()),
    }
    print(f"\nThe gateway's MB after each {REFUSALS // REPORTS} refusals of a 10 MB image:")
    for name, send in senders.items():
        sizes = []
        for _ in range(REPORTS):
            statuses = {send() for _ in range(REFUSALS // REPORTS)}
            sizes.append(resident_bytes([gateway]) // MB)
        print(name, *statuses, sizes, flush=True)


def main() -> None:
    checkpoints.CONTEXT_TOKENS = CONTEXT_TOKENS
    with TemporaryDirectory() as folder:
        model = checkpoints.build("llava", Path(folder))
        settings = UpSettings(
            model=model, http_port=0, grpc_port=0, threads=1, kv_pool_tokens=CONTEXT_TOKENS
        )
        with running_stack(settings) as stack:
            measure_pauses(stack)
            measure_refusals(stack)


if __name__ == "__main__":
    main()
