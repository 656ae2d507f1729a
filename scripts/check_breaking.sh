#!/usr/bin/env bash
# Every committed version of the contract is released, so the protos must stay compatible with all.
set -euo pipefail
buf=${1:-buf}
for commit in $(git log --format=%H -- protos); do
    released=$(mktemp -d)
    trap 'rm -rf "$released"' EXIT
    git archive "$commit" buf.yaml protos | tar -x -C "$released"
    "$buf" breaking --against "$released"
    rm -rf "$released"
done
