"""What a long PDF costs the gateway, and what a huge photograph costs an encoder.

Run it as `python -m benchmarks.documents`. The model is tiny, so that the files' costs show.
"""

import io
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw

from tests.support.checkpoints import build
from triptych import document
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

PAGES = 100
A4_AT_144_DPI = (1191, 1684)
PHOTOGRAPH = "examples/astronaut.jpg"


def scanned_pdf() -> bytes:
    pages = [Image.new("L", A4_AT_144_DPI, "white") for _ in range(PAGES)]
    for number, page in enumerate(pages, start=1):
        ImageDraw.Draw(page).text(
            (100, 100), f"This is page {number}. " * 4 + "\nText" * 40, font_size=24
        )
    pages[0].save(
        file := io.BytesIO(), "PDF", resolution=144, save_all=True, append_images=pages[1:]
    )
    return file.getvalue()


def photograph(size: tuple[int, int]) -> bytes:
    Image.open(PHOTOGRAPH).resize(size).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def peak_growth(pid: int, work: Callable[[], object]) -> float:
    """The most megabytes by which the process grew during the work."""

    def megabytes(name: str) -> float:
        [kilobytes] = re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        return int(kilobytes) * 1024 / 1e6

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before


def measure(model: str) -> None:
    settings = UpSettings(model=model, http_port=0, grpc_port=0, max_image_tokens=12)
    with running_stack(settings) as stack, stack.client() as client:
        pids = {child.role: child.process.pid for child in stack.children}

        def growth(role: str, file: bytes, pages: str = "") -> float:
            files = [document(file, pages)]
            return peak_growth(pids[role], lambda: client.generate("Hi", files=files, max_tokens=1))

        pdf = scanned_pdf()
        growth("gateway", photograph((640, 480)))  # so that all is warm
        page_megabytes = 3 * A4_AT_144_DPI[0] * A4_AT_144_DPI[1] / 1e6
        print(f"The PDF has {len(pdf) / 1e6:.1f} MB, and a page's pixels {page_megabytes:.1f} MB")
        for pages in ("1", f"1-{PAGES}"):
            print(f"Pages {pages}: the gateway grew by {growth('gateway', pdf, pages):.0f} MB")
        for size in ((12_000, 9000), (4000, 3000)):
            grown = growth("encoder", photograph(size))
            print(f"A JPEG of {size[0]} x {size[1]}: the encoder grew by {grown:.0f} MB")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        measure(build("qwen2_5_vl", Path(folder)))
