"""How much slower a fresh stack's first request is than the later ones, stage by stage.

python benchmarks/first_request.py [MODEL]
"""

import io
import random
import statistics
import sys
import time

from PIL import Image

from triptych import Client
from triptych.settings import DEFAULT_MODEL
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

LATER_REQUESTS = 5
STAGES = ("prepare", "encode", "prefill", "decode")


def time_request(client: Client, seed: int) -> dict[str, float]:
    """The seconds in each stage, for a request that no cache can help."""
    picture = Image.frombytes("RGB", (256, 256), random.Random(seed).randbytes(3 * 256 * 256))
    picture.save(file := io.BytesIO(), "JPEG")
    started = time.perf_counter()
    answer = client.generate(
        "What is this?",
        images=[file.getvalue()],
        detail="low",
        temperature=0.7,
        top_p=0.9,
        max_tokens=8,
        ignore_eos=True,
        cache_salt=str(seed),
    )
    whole = time.perf_counter() - started
    stages = {stage: getattr(answer.timings, f"{stage}_seconds") for stage in STAGES}
    return stages | {"whole": whole}


def main(model: str = DEFAULT_MODEL) -> None:
    settings = UpSettings(model=model, http_port=0, grpc_port=0)
    with running_stack(settings) as stack, stack.client() as client:
        client.status()  # connects
        first, *later = (time_request(client, seed) for seed in range(1 + LATER_REQUESTS))
    print("| Stage | First, ms | Later, ms | Ratio |\n|---|---|---|---|")
    for stage, seconds in first.items():
        usual = statistics.median(each[stage] for each in later)
        print(f"| {stage} | {1000 * seconds:.0f} | {1000 * usual:.0f} | {seconds / usual:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
