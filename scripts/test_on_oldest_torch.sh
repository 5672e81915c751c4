#!/bin/sh
# Runs the capture tests on torch 2.11, the oldest that the package takes. Further arguments go to pytest.
# CI leaves this out, because PyPI's build of that torch is several gigabytes.
#   scripts/test_on_oldest_torch.sh DIR     DIR holds the virtual environment, and is made if need be
set -eu
environment=${1:?give a directory for the virtual environment}
shift
cd "$(dirname "$0")/.."
if [ ! -x "$environment/bin/pytest" ]; then
    python3 -m venv "$environment"
    "$environment/bin/pip" install -q 'torch==2.11.*' -e '.[dev]'
fi
exec "$environment/bin/pytest" -q -n auto -m "" tests/capture tests/compat tests/frontends tests/runtime tests/test_catalogue.py "$@"
