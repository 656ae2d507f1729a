#!/usr/bin/env bash
# Rewrites a constraints file from a virtual environment in which the tests pass.
#   scripts/pin_versions.sh [ENVIRONMENT [FILE]]
set -euo pipefail
cd "$(dirname "$0")/.."
{
    echo "# The versions that CI tests. Rewritten by scripts/pin_versions.sh."
    # torch pins its own CUDA libraries, which differ between platforms.
    .venv/bin/pip --python "${1:-.venv}/bin/python" list --format=freeze --exclude-editable |
        grep -viE '^(nvidia-|cuda-|triton=|pip=|setuptools=)'
} > "${2:-constraints.txt}"
