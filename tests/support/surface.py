"""Describes what programs may rely on, a line for each fact, so that releases can be compared."""

import asyncio
import dataclasses
import importlib
import inspect
import json
import re
import sys
import typing

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families

from tests.support.pictures import data_url, photo
from tests.support.processes import ROOT
from tests.support.stack import running_stack
from triptych import Client, v1
from triptych_cli.main import app

# What `triptych` exports, and every import that the README, the docs or the examples show.
PYTHON_NAMES = {
    "triptych": ["Answer", "AsyncClient", "Client", "Tls", "TriptychError", "message"],
    "triptych.errors": ["StartupError"],
    "triptych_cli.printing": ["print_answer", "print_timings"],
    "triptych_cli.supervisor": ["UpSettings"],
    "triptych_cli.up": ["running_stack"],
}
ROUTES = [
    *(("GET", path) for path in ["/", "/health", "/limits", "/metrics", "/metrics/targets"]),
    *(("GET", path) for path in ["/progress/ID", "/status", "/v1/models", "/v1/models/NAME"]),
    *(("POST", path) for path in ["/cache/clear", "/embed", "/v1/chat/completions"]),
]


async def describe(stack):
    return [*flags(), *variables(), *python_names(), *await routes(stack), *await metrics(stack)]


def flags(command=None, name="triptych"):
    command = command or typer.main.get_command(app)
    for each in command.params:
        for spelling in [*each.opts, *each.secondary_opts]:
            yield f"{name} {spelling} default={each.default}"
        for one in getattr(each.type, "choices", ()):
            yield f"{name} {each.opts[0]} choice={one}"
    for word, child in getattr(command, "commands", {}).items():
        yield from flags(child, f"{name} {word}")


def variables():
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            if each.envvar:
                yield f"triptych {name} {each.opts[0]} {each.envvar}"
    for path in ROOT.glob("docker-compose*.yaml"):
        for variable in re.findall(r"\$\{(\w+)", path.read_text()):
            # SGLang's file is only ever laid over the main one, so either may read a variable.
            yield f"{'compose.cpu' if 'cpu' in path.name else 'compose'} {variable}"


def python_names():
    for module, names in PYTHON_NAMES.items():
        for name in names:
            yield from _members(f"{module}.{name}", getattr(importlib.import_module(module), name))
    [options] = typing.get_args(inspect.signature(Client.generate).parameters["options"].annotation)
    yield from (f"triptych.Client.generate option {name}" for name in options.__annotations__)
    for name, value in vars(v1).items():
        origin = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        if origin.startswith("triptych.") or name.isupper():
            yield f"triptych.v1.{name}"


def _members(path, value):
    yield path
    if hasattr(value, "model_fields"):
        yield from (f"{path}.{field}" for field in value.model_fields)
        return
    if dataclasses.is_dataclass(value):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
    if inspect.isclass(value):
        for name, member in inspect.getmembers(value, inspect.isfunction):
            if not name.startswith("_") or name == "__init__":
                yield from _members(f"{path}.{name}", member)
        return
    for place, parameter in enumerate(inspect.signature(value).parameters.values()):
        yield f"{path} parameter {place} {parameter.replace(annotation=parameter.empty)}"


async def metrics(stack):
    """After one answer and one refusal, since a labelled metric shows only once it is used."""
    await stack.client.generate("Hi", images=[photo()], max_tokens=3, min_tokens=3)
    await stack.http.post("/v1/chat/completions", json={"messages": []})
    [found] = (await stack.http.get("/metrics/targets")).json()
    urls = [stack.gateway.url, *(f"http://{target}" for target in found["targets"])]
    lines = []
    async with httpx.AsyncClient(trust_env=False) as http:
        for url in urls:
            for family in text_string_to_metric_families((await http.get(f"{url}/metrics")).text):
                if not family.name.endswith("_created"):
                    lines.append(f"{family.type} {family.name}")
                    lines += [
                        f"{family.type} {family.name} label={label}"
                        for sample in family.samples
                        for label in sample.labels
                    ]
    return lines


async def routes(stack):
    """Calls each route, and describes its status and the fields of its JSON."""
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
        "/embed": {"image_url": {"url": data_url(photo())}},
    }
    lines = []
    for method, path in ROUTES:
        url = path.replace("NAME", stack.model)
        response = await stack.http.request(method, url, json=bodies.get(path))
        kind = response.headers["content-type"].partition(";")[0]
        lines.append(f"{method} {path} {response.status_code} {kind}")
        if kind == "application/json":
            lines += [f"{method} {path} {field}" for field in _fields(response.json())]
    return lines


def _fields(value, path=""):
    if isinstance(value, list):
        for each in value:
            yield from _fields(each, f"{path}[]")
    elif isinstance(value, dict):
        for name, each in value.items():
            yield f"{path}.{name}"
            if name != "fast_paths":  # its keys depend on the host
                yield from _fields(each, f"{path}.{name}")


async def _print_surface(model):
    async with running_stack(model) as stack:
        print(json.dumps(await describe(stack)))


if __name__ == "__main__":
    asyncio.run(_print_surface(sys.argv[1]))
