#!/usr/bin/env bash
# Builds a manylinux wheel for one interpreter. From Python 3.12 on it serves later ones too.
# Usage: scripts/build-wheel.sh PYTHON FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"

scripts/highway-source.sh
options=(-C cmake.define.HEADRACE_MANYLINUX=ON)
if [[ -d build/highway ]]; then options+=(-C "cmake.define.FETCHCONTENT_SOURCE_DIR_HWY=$PWD/build/highway"); fi
rm -rf build/wheel
pip --python "$(command -v "$1")" wheel --quiet --no-deps --wheel-dir build/wheel "${options[@]}" .
auditwheel repair --strip --wheel-dir "$2" build/wheel/*.whl
