"""Answers a question from a folder of PDFs: python examples/ask_pdfs.py FOLDER "QUESTION"

One stack embeds each page as an image, and another reads the pages that match best. Without a GPU,
give smaller models: --embedder HuggingFaceTB/SmolVLM-256M-Instruct runs, though it was not trained
to search, and so does the same --reader.
"""

import argparse
from pathlib import Path

import numpy as np
import pypdfium2

from triptych import LLM, document, message

Page = tuple[Path, int]


def list_pages(folder: Path) -> list[Page]:
    files = sorted(each for each in folder.rglob("*") if each.suffix.lower() == ".pdf")
    return [(file, at + 1) for file in files for at in range(len(pypdfium2.PdfDocument(file)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--embedder", default="Qwen/Qwen3-VL-Embedding-2B")
    parser.add_argument("--reader", default="Qwen/Qwen3-VL-4B-Instruct")
    parser.add_argument("--pages", type=int, default=3, help="how many the reader is shown")
    arguments = parser.parse_args()
    if not (pages := list_pages(arguments.folder)):
        parser.error(f"{arguments.folder} holds no PDF")

    # The gateway reads the files itself, so that none is sent again for each of its pages.
    files = [document(file.resolve().as_uri(), str(number)) for file, number in pages]
    with LLM(arguments.embedder, runner="pooling", allowed_media_path=arguments.folder) as embedder:
        index = embedder.embed(
            [message("user", "", files=[each]) for each in files], input_type="document"
        )
        [query] = embedder.embed([arguments.question], input_type="query", progress=False)
    best = np.argsort(-(np.array(index) @ query))[: arguments.pages]

    with LLM(arguments.reader, allowed_media_path=arguments.folder) as reader:
        asked = message("user", arguments.question, files=[files[at] for at in best])
        [answer] = reader.chat([[asked]], temperature=0, max_tokens=300)
    print(answer.text.strip())
    for file, number in (pages[at] for at in best):
        print(f"From {file}, page {number}")


if __name__ == "__main__":
    main()
