"""Streams an answer with nothing but the generated stubs.

PYTHONPATH=sdk/python/gen python sdk/python/example.py 127.0.0.1:50051 cat.jpg "What is this?"
"""

import os
import sys
from pathlib import Path

import grpc

from triptych.v1 import gateway_pb2, gateway_pb2_grpc, prompt_pb2, sampling_pb2


def main(address: str, image_file: str, question: str) -> None:
    image = prompt_pb2.Image(data=Path(image_file).read_bytes(), detail=prompt_pb2.IMAGE_DETAIL_LOW)
    parts = [gateway_pb2.Part(image=image), gateway_pb2.Part(text=question)]
    request = gateway_pb2.GenerateRequest(
        messages=[gateway_pb2.Message(role=gateway_pb2.ROLE_USER, parts=parts)],
        sampling=sampling_pb2.Sampling(max_tokens=64, temperature=0),
    )
    key = os.environ.get("TRIPTYCH_API_KEY")
    metadata = (("authorization", f"Bearer {key}"),) if key else ()
    with grpc.insecure_channel(address) as channel:
        gateway = gateway_pb2_grpc.GatewayServiceStub(channel)
        for response in gateway.Generate(request, metadata=metadata):
            print(response.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
