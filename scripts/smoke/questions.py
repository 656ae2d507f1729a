"""Asks a gateway about a photograph, a PDF and a video. It runs in the gateway's image."""

import base64
import io
import sys
import time
from pathlib import Path
from typing import Any

import av
import httpx2
from PIL import Image, ImageDraw

PHOTOGRAPH = Path(__file__).parents[2] / "examples/astronaut.jpg"


def pdf_saying(text: str) -> bytes:
    page = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(page).text((128, 128), text, fill="black", anchor="mm", font_size=48)
    file = io.BytesIO()
    page.save(file, "PDF")
    return file.getvalue()


def video_of_a_ball(colour: str) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=4)
        stream.width = stream.height = 256
        for left in range(0, 128, 16):
            picture = Image.new("RGB", (256, 256), "white")
            ImageDraw.Draw(picture).ellipse((left, 64, left + 128, 192), fill=colour)
            frame = av.VideoFrame.from_image(picture)  # type: ignore[no-untyped-call]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def ask(gateway: httpx2.Client, part: dict[str, Any], question: str) -> str:
    messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    request = {"messages": messages, "temperature": 0, "max_tokens": 40}
    response = gateway.post("/v1/chat/completions", json=request)
    if response.is_error:
        sys.exit(f"the gateway answered {response.status_code}: {response.text}")
    return str(response.json()["choices"][0]["message"]["content"]).strip()


def main(url: str) -> None:
    photograph = {"image_url": {"url": data_url("image/jpeg", PHOTOGRAPH.read_bytes())}}
    pdf = {"file": {"file_data": data_url("application/pdf", pdf_saying("Harbour"))}}
    video = {"video_url": {"url": data_url("video/mp4", video_of_a_ball("green"))}}
    cases = [
        ("photograph", {"type": "image_url"} | photograph, "What is her job?", "astronaut"),
        ("PDF", {"type": "file"} | pdf, "What word is written here?", "harbour"),
        ("video", {"type": "video_url"} | video, "What color is the circle?", "green"),
    ]
    with httpx2.Client(base_url=url, timeout=300, trust_env=False) as gateway:
        for name, part, question, expected in cases:
            start = time.monotonic()
            answer = ask(gateway, part, question)
            print(f"{name}: {question} {answer!r} ({time.monotonic() - start:.1f} s)")
            if expected not in answer.lower():
                sys.exit(f"the answer about the {name} does not say {expected!r}")


if __name__ == "__main__":
    main(sys.argv[1])
