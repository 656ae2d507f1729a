"""Programs that some tests drive. CI has them all; elsewhere a test skips without its program."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.processes import ROOT


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tool(name):
    path = shutil.which(name) or shutil.which(name, path=ROOT / ".tools/bin")
    need(path, f"{name} is not installed; see docs/contributing/development.md")
    return path


def output(*command, **options):
    result = subprocess.run(
        list(map(str, command)), **{"cwd": ROOT, "capture_output": True, "text": True} | options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compose(*overrides, arguments=(), **variables):
    """The services, as compose resolves them."""
    names = ["docker-compose.yaml", *(f"docker-compose.{name}.yaml" for name in overrides)]
    command = [tool("docker-compose"), *(f"--file={name}" for name in names), *arguments]
    variables["COMPOSE_DISABLE_ENV_FILE"] = "1"
    return json.loads(output(*command, "config", "--format=json", env=variables))["services"]
