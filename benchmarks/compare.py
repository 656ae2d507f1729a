"""Runs one workload on each topology in turn, with aiperf as the load.

Flags that are not listed here go to `triptych up`, such as --model, --device and --encoders.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from matplotlib.figure import Figure
from prometheus_client.parser import text_string_to_metric_families

TOPOLOGIES = ["e+p+d", "e+pd", "ep+d", "epd"]
STAGES = ["encoder", "prefill", "decode"]


@dataclass(frozen=True)
class Result:
    report: dict[str, Any]  # aiperf's
    work: Counter[str]  # seconds in forward passes, by stage
    replicas: Counter[str]

    def figure(self, metric: str, statistic: str = "avg") -> float:
        return float(self.report.get(metric, {}).get(statistic, 0))

    def busy(self, stage: str) -> float:
        return self.work[stage] / self.replicas[stage] / self.figure("benchmark_duration")

    @property
    def figures(self) -> dict[str, float]:
        return {
            "First token p50, s": self.figure("time_to_first_token", "p50") / 1000,
            "First token p99, s": self.figure("time_to_first_token", "p99") / 1000,
            "Between tokens p50, ms": self.figure("inter_chunk_latency", "p50"),
            "Between tokens p99, ms": self.figure("inter_chunk_latency", "p99"),
            "Tokens/s": self.figure("output_token_throughput"),
            "Goodput, requests/s": self.figure("goodput"),
        }

    @property
    def cells(self) -> dict[str, str]:
        busiest, requests = max(STAGES, key=self.busy), self.figure("request_count")
        return {
            **{name: _rounded(value) for name, value in self.figures.items()},
            "Failed requests": f"{self.figure('error_request_count'):.0f}",
            **{
                f"{stage.title()} s/request": _rounded(self.work[stage] / requests)
                for stage in STAGES
            },
            "Bottleneck": f"{busiest}, {self.busy(busiest):.0%} busy",
        }


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--topologies", nargs="+", default=TOPOLOGIES, choices=TOPOLOGIES, help="which to run")
    add("--images", type=int, default=1, help="in each request")
    add("--image-size", default="512x512", help="width x height")
    add("--detail", choices=["auto", "low"], default="low", help="low reads an image as one tile")
    add("--prompt-tokens", type=int, default=32, help="of text")
    add("--output-tokens", type=int, default=64, help="in each answer")
    add("--concurrency", type=int, default=4, help="requests at once")
    add("--requests", type=int, default=16, help="in all")
    add("--first-token-target", type=float, default=5, help="for goodput, in seconds")
    add("--token-target", type=float, default=150, help="for goodput: an answer's mean ms a token")
    add(
        "--output", type=Path, default=Path("build/compare"), help="for the plot and aiperf's files"
    )
    add("--aiperf", default="aiperf", help="the program")
    return parser.parse_known_args()


@contextmanager
def stack(topology: str, flags: list[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "triptych_cli", "up", f"--topology={topology}", *flags]
    with (
        subprocess.Popen([*command, f"--http-port={port}", "--grpc-port=0"]) as up,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        try:
            while not is_ready(http):
                if up.poll() is not None:
                    sys.exit(f"{topology} did not start")
                time.sleep(0.5)
            yield http
        finally:
            up.terminate()


def is_ready(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        status = http.get("/status").json()
        return bool(status["ready"]) and all(each["healthy"] for each in status["workers"])
    return False


def work_seconds(http: httpx.Client) -> Counter[str]:
    """From the workers' own metrics."""
    seconds: Any = Counter()
    for target in http.get("/metrics/targets").json()[0]["targets"]:
        for family in text_string_to_metric_families(http.get(f"http://{target}/metrics").text):
            for sample in family.samples if family.name == "triptych_work_seconds" else ():
                seconds[sample.labels["work"]] += sample.value
    return Counter(seconds)


def run(topology: str, options: argparse.Namespace, flags: list[str]) -> Result:
    folder = options.output / topology
    folder.mkdir(parents=True, exist_ok=True)
    width, height = options.image_size.split("x")
    targets = f"time_to_first_token:{options.first_token_target * 1000} "
    targets += f"inter_token_latency:{options.token_target}"
    with stack(topology, [*flags, f"--image-detail={options.detail}"]) as http:
        status = http.get("/status").json()
        hello = {"messages": [{"role": "user", "content": "Warm up."}], "max_tokens": 4}
        http.post("/v1/chat/completions", json=hello, timeout=600).raise_for_status()
        settings = {
            "model": status["model"],
            "url": http.base_url,
            "endpoint-type": "chat",
            "concurrency": options.concurrency,
            "request-count": options.requests,
            "num-dataset-entries": options.requests,  # all different, so that no cache helps
            "synthetic-input-tokens-mean": options.prompt_tokens,
            "output-tokens-mean": options.output_tokens,
            # Under ignore_eos, runs of special tokens have no text, and would count as pauses.
            "extra-inputs": json.dumps({"min_tokens": options.output_tokens, "temperature": 0}),
            "goodput": targets,
            "random-seed": 0,
            "artifact-dir": folder,
            "ui-type": "none",
        }
        if options.images:
            settings["image-batch-size"] = options.images
            settings |= {"image-width-mean": width, "image-height-mean": height}
        command = [options.aiperf, "profile", "--streaming", "--use-server-token-count"]
        command += ["--no-gpu-telemetry", "--no-server-metrics"]
        command += [str(each) for name, value in settings.items() for each in (f"--{name}", value)]
        before = work_seconds(http)
        with (folder / "aiperf.log").open("w") as log:
            if subprocess.run(command, stdout=log, stderr=log).returncode:
                sys.exit(f"aiperf failed; see {log.name}")
        work = work_seconds(http) - before
    report = json.loads((folder / "profile_export_aiperf.json").read_text())
    return Result(report, work, Counter(worker["role"] for worker in status["workers"]))


def plot(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    names = next(iter(results.values())).figures
    for axes, name in zip(figure.subplots(2, 3).T.flat, names, strict=True):
        values = [result.figures[name] for result in results.values()]
        bars = axes.bar(list(results), values, color=[f"C{at}" for at in range(len(results))])
        axes.bar_label(bars, list(map(_rounded, values)))
        axes.set(title=name, yticks=[], ylim=(0, 1.15 * max(values) or 1))
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    options, flags = parse_arguments()
    results = {topology: run(topology, options, flags) for topology in options.topologies}
    print(
        "| |", " | ".join(f"`{name}`" for name in results), "|\n" + "|---" * len(results) + "|---|"
    )
    for row in next(iter(results.values())).cells:
        print(f"| {row} |", " | ".join(each.cells[row] for each in results.values()), "|")
    plot(results, options.output / "compare.png")
    print(f"\nThe plot is {options.output / 'compare.png'}")


if __name__ == "__main__":
    main()
