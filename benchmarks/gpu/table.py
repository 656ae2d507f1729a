"""The rows, their targets, and how the results are printed."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from benchmarks.gpu.workloads import PHONE, SCREEN, SQUARE, Figure, Workloads

Results = dict[str, dict[str, Figure | None]]  # by server and by row's name; None is a failure

GREEDY_SHARE_TARGET = 0.9
PAUSE_RATIO_TARGET = 0.1
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}


@dataclass(frozen=True)
class Row:
    """One workload. Its target is a share of its floor's speed."""

    name: str
    title: str
    measure: Callable[[Workloads], Awaitable[Figure]]
    target: float | None = None
    needs_batching: bool = False
    needs_triptych: bool = False


ROWS = [
    Row("stream", "One stream, 1,000 tokens of context", lambda w: w.one_stream(1000), 0.75),
    Row("long", "One stream, 30,000 tokens of context", lambda w: w.one_stream(30_000), 0.65),
    Row("prefill", "Prefill of 8,192 tokens", lambda w: w.prefill(8192), 0.7),
    Row("tower", "The tower, 1280 x 720", lambda w: w.tower(SCREEN), 0.5, needs_triptych=True),
    Row(
        "phone-tower", "The tower, 4032 x 3024", lambda w: w.tower(PHONE), 0.5, needs_triptych=True
    ),
    Row("photo", "First token, 1280 x 720", lambda w: w.photograph(SCREEN), 0.4),
    Row("phone", "First token, 4032 x 3024", lambda w: w.photograph(PHONE)),
    Row("greedy", "256 streams", lambda w: w.streams(256), 0.55, needs_batching=True),
    Row(
        "sampled",
        "256 streams with top-k and top-p",
        lambda w: w.streams(256, **SAMPLING),
        needs_batching=True,
    ),
    Row("fewer", "64 streams", lambda w: w.streams(64), needs_batching=True),
    Row(
        "schema",
        "64 streams with a schema",
        lambda w: w.streams_with_a_schema(64),
        needs_batching=True,
    ),
    Row(
        "phones",
        "8 requests with a 4032 x 3024 photograph",
        lambda w: w.image_requests(8, [PHONE]),
        needs_batching=True,
    ),
    Row(
        "albums",
        "64 requests with four 640 x 640 images",
        lambda w: w.image_requests(64, [SQUARE] * 4),
        needs_batching=True,
    ),
    Row(
        "pause",
        "Longest pause beside three 4032 x 3024 photographs",
        lambda w: w.longest_pause(3),
        needs_batching=True,
    ),
]


def describe(figure: Figure | None) -> str:
    if figure is None:
        return "failed"
    if figure.tokens:
        text = f"{figure.tokens / figure.seconds:,.0f} tokens/s"
    else:
        text = f"{figure.seconds * 1000:,.1f} ms"
    return f"{text} ({figure.floor / figure.seconds:.0%})" if figure.floor else text


def print_table(results: Results) -> None:
    print(f"| | Target | {' | '.join(f'`{server}`' for server in results)} |")
    print("|---" * (2 + len(results)) + "|")
    for row in ROWS:
        cells = [describe(own[row.name]) if row.name in own else "" for own in results.values()]
        if any(cells):
            target = f"{row.target:.0%}" if row.target else ""
            print(f"| {row.title} | {target} | {' | '.join(cells)} |")
    if comparisons := list(_comparisons(results)):
        print("\n| | Target | Ratio |\n|---|---|---|")
        print(*comparisons, sep="\n")


def _comparisons(results: Results) -> Iterator[str]:
    """The lines that divide one figure's time by another's."""
    as_greedy, combined = f"{GREEDY_SHARE_TARGET} or more", results.get("epd", {})
    for server, own in results.items():
        title = f"`{server}`: speed with top-k and top-p, to greedy"
        yield from _ratio(title, as_greedy, own.get("greedy"), own.get("sampled"))
        title = f"`{server}`: speed with a schema, to without"
        yield from _ratio(title, as_greedy, own.get("fewer"), own.get("schema"))
        if own is not combined:
            title = f"`{server}`: longest pause, to `epd`'s"
            target = f"{PAUSE_RATIO_TARGET} or less" if server == "e+p+d" else ""
            yield from _ratio(title, target, own.get("pause"), combined.get("pause"))
            title = f"`{server}`: speed with four images, to `epd`'s"
            yield from _ratio(title, "", combined.get("albums"), own.get("albums"))


def _ratio(title: str, target: str, above: Figure | None, below: Figure | None) -> Iterator[str]:
    """No line, unless both were measured."""
    if above and below:
        yield f"| {title} | {target} | {above.seconds / below.seconds:.2f} |"
