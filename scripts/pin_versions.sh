#!/usr/bin/env bash
# Rewrites constraints.txt from a virtual environment in which the tests pass.
set -euo pipefail
{
    echo "# The versions that CI tests. Rewritten by scripts/pin_versions.sh."
    # torch pins its own CUDA libraries, which differ between platforms.
    "${1:-.venv}/bin/pip" list --format=freeze --exclude-editable |
        grep -viE '^(nvidia-|cuda-|triton=|pip=|setuptools=)'
} > "$(dirname "$0")/../constraints.txt"
