"""What 16 adapters cost: in tokens a second, in memory, and in runs of the tower.

Run it as `python -m benchmarks.adapters`. Each adapter is random, and changes every projection of
the language model.
"""

import argparse
import asyncio
import secrets
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import psutil
import torch
from transformers import AutoModelForImageTextToText

from tests.support.pictures import photo
from triptych import AsyncClient
from triptych import v1 as pb
from triptych.models.adapter import ADAPTER_WEIGHTS
from triptych_cli.supervisor import UpSettings
from triptych_cli.up import running_stack

ADAPTERS, STREAMS, TOKENS, ROUNDS = 16, 32, 128, 5
KEY = secrets.token_hex()


def save_adapters(base: str, folder: Path, rank: int, dtype: torch.dtype) -> list[str]:
    config = peft.LoraConfig(r=rank, target_modules=r".*(text|language)_model\..*_proj")
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config).to(dtype)
    names = [f"tune-{number}" for number in range(ADAPTERS)]
    for name in names:
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.01)
        model.save_pretrained(str(folder / name))
    return names


async def tokens_a_second(client: AsyncClient, models: list[str]) -> float:
    """Sampled, so that no model gains from drafts by falling into a loop."""
    salt, started = secrets.token_hex(), time.perf_counter()
    answers = await asyncio.gather(
        *(
            client.generate(
                f"Tell story number {number}.",
                model=models[number % len(models)],
                cache_salt=salt,
                seed=number,
                max_tokens=TOKENS,
                ignore_eos=True,
            )
            for number in range(STREAMS)
        )
    )
    return sum(each.usage.completion_tokens for each in answers) / (time.perf_counter() - started)


async def worker_info(client: AsyncClient, stage: "pb.Stage.ValueType") -> pb.WorkerInfo:
    return next(each.info for each in (await client.status()).workers if each.role == stage)


async def measure(address: str, names: list[str], file_bytes: int) -> None:
    async with AsyncClient(address, api_key=KEY, timeout=600) as client:
        decode = psutil.Process((await worker_info(client, pb.STAGE_DECODE)).pid)
        for _ in range(2):
            await tokens_a_second(client, [""])
        before = decode.memory_full_info().uss
        for name in names:
            await client.load_lora_adapter(name, name)
        await tokens_a_second(client, names)
        each = (decode.memory_full_info().uss - before) / len(names)
        print(f"Decode's memory for each: {each / 1e6:.1f} MB, {each / file_bytes:.2f} of its file")

        rounds = [
            [await tokens_a_second(client, models) for models in ([""], names)]
            for _ in range(ROUNDS)
        ]
        base, mixed = map(statistics.median, zip(*rounds, strict=True))
        print(f"Tokens a second: {base:.0f} on the base, {mixed:.0f} mixed, {mixed / base:.2f}")

        for name in names:
            await client.generate("What?", images=[photo()], detail="low", model=name, max_tokens=1)
        print(f"Tower runs: {(await worker_info(client, pb.STAGE_ENCODER)).load.tiles_encoded}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--stored", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = UpSettings(http_port=0, grpc_port=0, allowed_lora_path=folder, api_key=KEY)
        dtype = getattr(torch, arguments.stored)
        names = save_adapters(settings.model, folder, arguments.rank, dtype)
        file_bytes = (folder / names[0] / ADAPTER_WEIGHTS).stat().st_size
        with running_stack(settings) as stack:
            asyncio.run(measure(stack.local_address, names, file_bytes))


if __name__ == "__main__":
    main()
