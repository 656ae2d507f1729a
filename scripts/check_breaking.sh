#!/usr/bin/env bash
# Clients that were generated from the last release's protos must keep working.
set -euo pipefail
last_release=488528c
released=$(mktemp -d)
trap 'rm -rf "$released"' EXIT
git archive "$last_release" buf.yaml protos | tar -x -C "$released"
"${1:-buf}" breaking --against "$released"
