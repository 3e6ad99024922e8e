#!/usr/bin/env bash
# Runs every linter on all code, and the type checker on the Python source. With --fix, formats the code instead.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"

cpp_files() { find include src cli python/binding tests benchmarks -type f \( "$@" \) -print0; }

if [[ ${1-} == --fix ]]; then
  cpp_files -name '*.cpp' -o -name '*.h' | xargs -0 clang-format -i
  ruff format --quiet .
  exec ruff check --quiet --fix .
fi

cpp_files -name '*.cpp' -o -name '*.h' | xargs -0 clang-format --dry-run --Werror
ruff format --check .
ruff check .
mypy
# clang-tidy reads GCC's commands: it has neither GCC's OpenMP header nor all of its warning flags.
cpp_files -name '*.cpp' | xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build/dev --quiet \
  --extra-arg=-fno-openmp --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics
