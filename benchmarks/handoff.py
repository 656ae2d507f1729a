"""The speed of a KV hand-off between two processes, beside a plain copy of as many bytes."""

import statistics
import time

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from triptych import Client
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

ROUNDS = 5
WORDS = (80, 1100, 3000)  # as many tokens as one tile, 17 tiles and three such images


def received(client: Client) -> tuple[float, float]:
    """Bytes and seconds so far, each timed by decode from asking for the blocks to having them."""
    address = client.status().workers[-1].info.metrics_address
    text = httpx.get(f"http://{address}/metrics", trust_env=False).text
    totals = {
        sample.name: sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    return totals["triptych_transfer_bytes_total"], totals["triptych_transfer_seconds_sum"]


def copy_seconds(source: np.ndarray, target: np.ndarray, size: int) -> float:
    """Like the blocks, these bytes are not in the processor's cache."""
    np.copyto(target, source)
    started = time.perf_counter()
    np.copyto(target[:size], source[:size])
    return time.perf_counter() - started


def main() -> None:
    source, target = np.ones(400_000_000, np.uint8), np.ones(400_000_000, np.uint8)
    settings = UpSettings(http_port=0, grpc_port=0)
    with running_stack(settings) as stack, stack.client() as client:
        client.generate("Warm up.", max_tokens=2, min_tokens=2)
        print("| Size, MB | Hand-off, GB/s | memcpy, GB/s | Ratio |\n|---|---|---|---|")
        for words in WORDS:
            handoffs, copies = [], []
            for _ in range(ROUNDS):
                client.clear_caches()
                bytes_before, seconds_before = received(client)
                client.generate("one " * words, max_tokens=2, min_tokens=2)
                bytes_after, seconds_after = received(client)
                size = int(bytes_after - bytes_before)
                handoffs.append(size / (seconds_after - seconds_before) / 1e9)
                copies.append(size / copy_seconds(source, target, size) / 1e9)
            ours, plain = statistics.median(handoffs), statistics.median(copies)
            print(f"| {size / 1e6:.0f} | {ours:.1f} | {plain:.1f} | {ours / plain:.2f} |")


if __name__ == "__main__":
    main()
