#!/usr/bin/env bash
# Runs on a GPU machine that has torch, Triton, NumPy and PyG, with what scripts/pack_for_gpu.py put in .gpu/.
#   scripts/on_gpu.sh --parts parity --json gpu.json    any flags of benchmarks/gpu.py
#   scripts/on_gpu.sh pytest tests/kernels              any arguments of pytest
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
pack=$root/.gpu

# Nothing is installed into the machine's own Python.
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
if [ -d "$pack/wheels" ]; then
    python3 -m pip install -q --no-index --no-deps --no-compile --no-cache-dir --target "$site" "$pack"/wheels/*.whl
fi
export PYTHONPATH=$root:$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

if [ "${1-}" = pytest ]; then
    python3 -m "$@"
elif [ -d "$pack/data" ]; then
    python3 "$root/benchmarks/gpu.py" "$pack/data" "$@"
else
    python3 "$root/benchmarks/gpu.py" "$@"
fi
