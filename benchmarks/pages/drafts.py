"""Tokens a second while a page is written, against `--no-speculation`. The two take turns."""

from collections import defaultdict
from typing import Any

from benchmarks.pages.corpus import MAX_TOKENS, PROMPT, Page
from triptych import Client, document
from triptych.client import Answer

WRONG_PAGES, WRONG_TOKENS = 4, 400
CROWD, CROWD_TOKENS = 64, 64

Pair = tuple[Answer, Answer]  # with drafts, and without


def compare_drafts(ours: Client, plain: Client, pages: list[Page]) -> None:
    def ask(**options: Any) -> Pair:
        options = {"temperature": 0, "max_tokens": MAX_TOKENS} | options
        return ours.generate(PROMPT, **options), plain.generate(PROMPT, **options)

    rows: defaultdict[str, list[Pair]] = defaultdict(list)
    for page in pages:
        pair = ask(files=[document(page.file, str(page.number))])
        _report(f"  {page.file.name}, page {page.number}", [pair])
        rows[page.kind if page.text else "no text layer"].append(pair)
        if page.text:
            rows["all with a text layer"].append(pair)
    with_text = [page for page in pages if page.text]
    step = max(1, len(with_text) // WRONG_PAGES)
    for page, other in list(zip(with_text, reversed(with_text), strict=True))[::step]:
        if page.file != other.file:
            pair = ask(images=[page.png], prediction=other.text, max_tokens=WRONG_TOKENS)
            rows["another document's text"].append(pair)
    first = [document(with_text[0].file, str(with_text[0].number))]
    crowd = {"n": CROWD, "max_tokens": CROWD_TOKENS, "min_tokens": CROWD_TOKENS}
    rows[f"{CROWD} answers at once"] = [ask(files=first, **crowd) for _ in range(2)]
    for name, pairs in rows.items():
        _report(name, pairs)


def _report(name: str, pairs: list[Pair]) -> None:
    ours, plain = (
        sum(each.usage.completion_tokens for each in side)
        / sum(each.timings.decode_seconds + each.timings.decode_wait_seconds for each in side)
        for side in zip(*pairs, strict=True)
    )
    tokens = sum(each.usage.completion_tokens for each, _ in pairs)
    same = sum(one.token_ids == other.token_ids for one, other in pairs)
    print(
        f"{name}: {tokens} tokens at {ours:.0f} against {plain:.0f} a second, {ours / plain:.2f} "
        f"times; the same tokens in {same} of {len(pairs)}",
        flush=True,
    )
