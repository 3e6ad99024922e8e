#!/usr/bin/env bash
# Gathers into offline/ what the GPU checks need and a GPU host seldom has, so that they run there without a network.
# Run it on x86-64 Debian or Ubuntu. Usage: scripts/gather-offline.sh [THE HOST'S PYTHON VERSION]
set -euo pipefail
cd "$(dirname "$0")/.."

python_version=${1:-3.12}
most_megabytes=40
rm -rf offline offline.partial
mkdir -p offline.partial/wheels

# The C++ libraries, as they are installed here: headers, CMake packages and shared objects.
packages=(libhwy-dev libfmt-dev nlohmann-json3-dev libcli11-dev)
mapfile -t runtimes < <(dpkg-query -W -f '${Depends}\n' "${packages[@]}" | grep -oE 'lib(hwy|fmt)[0-9][a-z0-9]*')
dpkg-query -L "${packages[@]}" "${runtimes[@]}" | grep -E '^/usr/(include|lib|share/cmake)/|/copyright$' |
  sed 's|^/||' | tar -C / --no-recursion -cf - -T - | tar -C offline.partial -xf -

# What the tests and diffusers import, beyond PyTorch, transformers, accelerate, peft, pytest and what those bring.
.venv/bin/python -m pip download --quiet --no-deps --only-binary :all: --dest offline.partial/wheels \
  --python-version "$python_version" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
  --constraint requirements/build.txt --constraint requirements/test.txt \
  pytest-timeout hjson gguf diffusers importlib_metadata zipp pillow requests urllib3 charset_normalizer

megabytes=$(($(du --summarize --bytes offline.partial | cut -f1) / 1000000 + 1))
if ((megabytes > most_megabytes)); then
  echo "offline.partial/ has $megabytes MB, which is more than $most_megabytes. Look there for what has grown." >&2
  exit 1
fi
mv offline.partial offline
echo "offline/ has $megabytes MB. Copy the checkout with it to the GPU host, and run make test-gpu there."
