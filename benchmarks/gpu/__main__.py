"""Times a Qwen model on one GPU, and prints each figure as a share of the GPU's own limit.

Each topology runs in turn, then transformers' `generate`, and then each --peer. Flags that are not
listed here go to `triptych up`. The status is 1 if Triptych failed a row or lacked a fast path.
"""

import argparse
import multiprocessing
import shlex
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch
import uvloop
from transformers import AutoConfig

from benchmarks.gpu.checkpoint import write_checkpoint
from benchmarks.gpu.contest import Contest, report
from benchmarks.gpu.floors import Floors, Hardware, measure_hardware
from benchmarks.gpu.prompts import Prompts
from benchmarks.gpu.servers import HOST, Launch
from benchmarks.gpu.shapes import SHAPES
from benchmarks.gpu.table import ROWS, print_table

Result = TypeVar("Result")

TOPOLOGIES = ["e+p+d", "e+pd", "epd"]
TIMED_SHAPES = [name for name in SHAPES if name.startswith("Qwen")]
PACKAGES = ["torch", "transformers", "triton", "nixl"]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="make bench-gpu", description=__doc__, allow_abbrev=False)
    servers, rows = [*TOPOLOGIES, "generate"], [row.name for row in ROWS]
    add = parser.add_argument
    add("--model", help="a Qwen checkpoint, in place of random weights")
    add("--shapes", default=TIMED_SHAPES[0], choices=TIMED_SHAPES, help="of the random weights")
    add("--backend", default="hf", choices=["hf", "sglang"], help="of Triptych's topologies")
    add("--device", default="cuda:0", help="one device; default: %(default)s")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    add("--servers", nargs="*", default=servers, choices=[*servers, "ep+d"], help="which to run")
    add("--rows", nargs="+", default=rows, choices=rows, help="which to measure")
    add(
        "--peer",
        action="append",
        default=[],
        type=_named_command,
        metavar="NAME=COMMAND",
        help="another server, whose command may use {model} and must listen on {port}",
    )
    add("--layers", type=int, help="cut the random model down, to try this on a CPU")
    add("--scale", type=float, default=1, help="shrink the work, to try this on a CPU")
    add("--output", type=Path, default=Path("build/gpu"), help="for the model and the logs")
    options, flags = parser.parse_known_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; to try a CPU, see docs/reference/performance.md")
    if "," in options.device:
        parser.error("--device takes one device, since the floors are those of one")
    names = [*options.servers, *(name for name, _ in options.peer)]
    if len(set(names)) < len(names):
        parser.error("each server needs a name of its own")
    if options.model and options.layers:
        parser.error("--layers cuts down the random model, and not a --model")
    if options.model and "qwen" not in AutoConfig.from_pretrained(options.model).model_type:
        parser.error("the towers' floors are worked out for the Qwen families only")
    return options, flags


def _named_command(argument: str) -> tuple[str, list[str]]:
    name, _, command = argument.partition("=")
    if not name.isidentifier() or "{port}" not in command:
        raise argparse.ArgumentTypeError(f"{argument!r} is not NAME=COMMAND with a {{port}} in it")
    return name, shlex.split(command)


def in_another_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """This process must keep none of the GPU's memory, since the KV pools take what is free."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def random_model(options: argparse.Namespace) -> str:
    suffix = f"-{options.layers}-layers" if options.layers else ""
    folder = options.output.resolve() / f"{options.shapes.lower()}{suffix}"
    if not folder.exists():
        report(f"Writing {folder}")
        in_another_process(write_checkpoint, folder, options.shapes, options.device, options.layers)
    return str(folder)


def launches(options: argparse.Namespace, model: str, flags: list[str]) -> list[Launch]:
    common = [f"--model={model}", f"--device={options.device}", f"--dtype={options.dtype}"]
    up = [
        sys.executable,
        "-m",
        "triptych_cli",
        "up",
        *common,
        f"--backend={options.backend}",
        *flags,
    ]
    up += [f"--host={HOST}", "--http-port={port}", "--grpc-port={grpc_port}"]
    generate = [sys.executable, "-m", "benchmarks.generate_server", *common, "--port={port}"]
    ours = [
        Launch(name, generate, batches=False)
        if name == "generate"
        else Launch(name, [*up, f"--topology={name}"], is_triptych=True)
        for name in options.servers
    ]
    peers = [
        Launch(name, [word.replace("{model}", model) for word in command])
        for name, command in options.peer
    ]
    return [*ours, *peers]


def heading(options: argparse.Namespace, hardware: Hardware) -> str:
    model = options.model or f"Random weights at {options.shapes}'s shapes"
    if options.layers:
        model += f", with --layers {options.layers}"
    if options.scale != 1:
        model += f", at --scale {options.scale}"
    return (
        f"{model}, in {options.dtype}, with --backend {options.backend}.\n"
        f"{hardware.name}: it copies {hardware.bytes_per_second / 1e9:,.0f} GB/s, "
        f"and multiplies at {hardware.flops_per_second / 1e12:.3g} TFLOP/s.\n"
        f"{', '.join(f'{name} {version(name)}' for name in PACKAGES)}.\n"
    )


def main() -> None:
    options, flags = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its server is stopped too
    options.output.mkdir(parents=True, exist_ok=True)
    model = options.model or random_model(options)
    hardware = in_another_process(measure_hardware, options.device, options.dtype)
    print(heading(options, hardware), flush=True)
    rows = [row for row in ROWS if row.name in options.rows]
    floors = Floors(AutoConfig.from_pretrained(model), hardware)
    contest = Contest(rows, Prompts(model), floors, options.scale, options.output)
    for launch in launches(options, model, flags):
        uvloop.run(contest.take_turn(launch))
    print_table(contest.results)
    print("", *(f"- {note}" for note in contest.notes), sep="\n")
    sys.exit(contest.has_failed)


if __name__ == "__main__":
    main()
