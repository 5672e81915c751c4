#!/bin/sh
# Runs the interpreter's tests, without torch, on each CPython whose bytecode it reads. Further arguments go to pytest.
#   scripts/test_interpreter.sh DIR     DIR holds the environments, which micromamba makes from conda-forge if need be
set -eu
mkdir -p "${1:?give a directory for the environments}"
environments=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/.."
for version in 3.11 3.12 3.13 3.14; do
    if [ ! -x "$environments/$version/bin/pytest" ]; then
        micromamba create -q -y -p "$environments/$version" -c conda-forge "python=$version" pytest
    fi
    echo "CPython $version"
    "$environments/$version/bin/python" -m pytest -q --noconftest tests/capture/test_interpreter.py "$@"
done
