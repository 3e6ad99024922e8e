#!/usr/bin/env bash
# Runs every linter on all code, and the type checker on the Python source. With --fix, formats the code instead.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"

# A release's examples stay as that release had them.
cpp_files() {
  find include src cli libtorch python/binding tests examples benchmarks -type f \( "$@" \) \
    -not -path 'tests/releases/*/examples/*' -print0
}

if [[ ${1-} == --fix ]]; then
  cpp_files -name '*.cpp' -o -name '*.h' | xargs -0 clang-format -i
  ruff format --quiet .
  exec ruff check --quiet --fix .
fi

cpp_files -name '*.cpp' -o -name '*.h' | xargs -0 clang-format --dry-run --Werror
ruff format --check .
# Ruff's cache does not notice a new folder, which can change how imports are sorted.
ruff check --no-cache .
mypy
# clang-tidy reads GCC's commands: it has neither GCC's OpenMP header nor all of its warning flags.
# It takes the sources as an installation compiles them, a folder as one file, since most of its time goes to the headers.
cmake -G Ninja --log-level=WARNING -S . -B build/joined -DHEADRACE_PYTHON=ON -DPython_EXECUTABLE="$PWD/.venv/bin/python"
{
  printf '%s\0' -p=build/package build/package/libtorch/CMakeFiles/*/Unity/*.cxx
  printf '%s\0' -p=build/libtorch-tests build/libtorch-tests/CMakeFiles/*/Unity/*.cxx
  printf -- '-p=build/joined\0%s\0' build/joined/{src,cli,python/binding}/CMakeFiles/*/Unity/*.cxx src/kernels/simd_*.cpp
  printf -- '-p=build/examples\0%s\0' examples/cpp/*.cpp
  find tests benchmarks -name '*.cpp' -not -path 'tests/libtorch/*' -not -path 'tests/releases/*' \
    -printf '-p=build/dev\0%p\0'
} | xargs -0 -n 2 -P "$(nproc)" clang-tidy --quiet \
  --extra-arg=-fno-openmp --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics
