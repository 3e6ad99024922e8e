#!/usr/bin/env bash
# Installs what is missing: system packages, then .venv with requirements/build.txt and each group named.
# Usage: scripts/setup.sh [test] [lint] [bench] [fuzz] [record] [wheel] [aarch64]
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(g++ ccache libhwy-dev libfmt-dev nlohmann-json3-dev libcli11-dev libgloo-dev libgtest-dev libbenchmark-dev)
python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)
python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
  packages+=(python3-dev)
if [[ " $* " == *" test "* ]]; then packages+=(iproute2); fi
if [[ " $* " == *" lint "* ]]; then packages+=(clang-tidy); fi
if [[ " $* " == *" fuzz "* ]]; then packages+=(clang libclang-rt-dev); fi
if [[ " $* " == *" aarch64 "* ]]; then packages+=(g++-aarch64-linux-gnu qemu-user); fi
if [[ " $* " == *" record "* ]]; then packages+=(strace); fi

if command -v dpkg-query >/dev/null; then
  missing=()
  for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  if ((${#missing[@]})); then
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    echo "Installing missing system packages${as_root:+ with sudo}: ${missing[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
  fi
fi

[[ -x .venv/bin/pip ]] || python3 -m venv .venv
for group in torch build "$@"; do
  if [[ -f requirements/$group.txt ]] && ! cmp -s "requirements/$group.txt" ".venv/installed-$group.txt"; then
    echo "Installing requirements/$group.txt into .venv"
    .venv/bin/python -m pip install --quiet --requirement "requirements/$group.txt"
    cp "requirements/$group.txt" ".venv/installed-$group.txt"
  fi
done

# The package is used in place, with the extension that the build puts into it.
echo "$PWD/python" >"$(echo .venv/lib/python3*/site-packages)/headrace.pth"
