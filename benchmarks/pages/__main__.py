"""Turns a folder of PDFs into text with granite-docling, in several ways, and compares their speed.

    python -m benchmarks.pages FOLDER --docling-python PYTHON --peer vllm=http://127.0.0.1:8103

It starts its own stacks. Start each peer first, with the same model.
"""

import argparse
import base64
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2

from benchmarks.pages.corpus import MAX_TOKENS, MODEL, PROMPT, Page, read_pages
from benchmarks.pages.drafts import compare_drafts
from triptych_cli.batch.running import EXIT_SOME_FAILED
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

PEER_CONCURRENCY = 8


def time_convert(url: str, folder: Path, output: Path) -> float:
    """The whole command, its start included."""
    command = [sys.executable, "-m", "triptych_cli", "convert", str(folder), "-o", str(output)]
    started = time.perf_counter()
    result = subprocess.run([*command, "--gateway", url, f"--max-tokens={MAX_TOKENS}"])
    if result.returncode not in (0, EXIT_SOME_FAILED):
        sys.exit(result.returncode)
    return time.perf_counter() - started


def time_peer(url: str, pages: list[Page]) -> float:
    """A bare script, which is spared the rendering and writes nothing."""

    def ask(page: Page) -> int:
        image = {"url": f"data:image/png;base64,{base64.b64encode(page.png).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": PROMPT}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": MAX_TOKENS}
        reply = http.post("/v1/chat/completions", json=body | {"model": model, "temperature": 0})
        return int(reply.raise_for_status().json()["usage"]["completion_tokens"])

    with httpx2.Client(base_url=url, timeout=None, trust_env=False) as http:
        model = http.get("/v1/models").json()["data"][0]["id"]
        started = time.perf_counter()
        with ThreadPoolExecutor(PEER_CONCURRENCY) as threads:
            print(f"{url} wrote {sum(threads.map(ask, pages))} tokens", flush=True)
        return time.perf_counter() - started


def time_docling(python: str, pages: list[Page]) -> float:
    script = Path(__file__).with_name("docling_pipeline.py")
    files = dict.fromkeys(page.file for page in pages)
    return float(subprocess.check_output([python, script, str(MAX_TOKENS), *files]).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of PDFs, with a subfolder for each kind")
    parser.add_argument("--docling-python", help="the Python of an environment that has docling")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--output", type=Path, help="a new folder in which to keep the Markdown")
    arguments = parser.parse_args()
    pages = read_pages(arguments.folder)

    def report(name: str, seconds: float) -> None:
        rate = 60 * len(pages) / seconds
        print(f"{name}: {rate:.2f} pages a minute, {seconds / ours:.2f} times our time", flush=True)

    with TemporaryDirectory() as scratch:
        # The store is empty while `convert` runs. It then spares the second stack its tower.
        store = Path(scratch, "store")
        settings = UpSettings(model=MODEL, http_port=0, grpc_port=0, embedding_store=store)
        with running_stack(settings) as stack:
            output = arguments.output or Path(scratch, "markdown")
            report("convert", ours := time_convert(stack.url, arguments.folder, output))
            with running_stack(settings.model_copy(update={"speculation": False})) as plain:
                compare_drafts(stack.client(), plain.client(), pages)
    for name, _, url in (peer.partition("=") for peer in arguments.peer):
        report(name, time_peer(url, pages))
    if arguments.docling_python:
        report("docling", time_docling(arguments.docling_python, pages))


if __name__ == "__main__":
    main()
