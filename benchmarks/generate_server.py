"""The baseline: transformers' own `generate`, one request at a time, behind a streaming chat API.

It takes just what the benchmark sends: greedy requests of a fixed length.
"""

import argparse
import base64
import io
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from triptych.settings import DEFAULT_MODEL

ONE_TILE = {"do_image_splitting": False}  # as the race asks of SmolVLM, with `detail: low`


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True
    processor: Any
    model: Any

    def do_GET(self) -> None:
        self._begin("application/json")
        self.wfile.write(json.dumps({"data": [{"id": self.model.name_or_path}]}).encode())

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        inputs = self.processor.apply_chat_template(
            [_turn(message) for message in request["messages"]],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=ONE_TILE if self.model.name_or_path == DEFAULT_MODEL else {},
        ).to(self.model.device)
        self._begin("text/event-stream")
        count, prompt = request["max_tokens"], inputs["input_ids"].shape[1]
        output = self.model.generate(
            **inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count, streamer=self
        )
        usage = {"prompt_tokens": prompt, "completion_tokens": output.shape[1] - prompt}
        self._event({"usage": usage})

    def put(self, token_ids: torch.Tensor) -> None:
        if token_ids.ndim == 1:  # `generate` streams the prompt first, as a batch
            text = self.processor.tokenizer.decode(token_ids)
            self._event({"choices": [{"delta": {"content": text}}]})

    def end(self) -> None:
        pass

    def log_message(self, *unused: Any) -> None:
        pass

    def _begin(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _event(self, data: object) -> None:
        self.wfile.write(f"data: {json.dumps(data)}\n\n".encode())


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [_part(part) for part in parts]}


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return part
    data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    return {"type": "image", "image": Image.open(io.BytesIO(data))}


class QueueingServer(HTTPServer):
    request_queue_size = 64


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8100)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    Handler.processor = AutoProcessor.from_pretrained(options.model)
    Handler.model = AutoModelForImageTextToText.from_pretrained(
        options.model, dtype=options.dtype, device_map=options.device
    )
    QueueingServer(("127.0.0.1", options.port), Handler).serve_forever()
