#!/usr/bin/env bash
# Builds one wheel, and runs the Python tests on it under the pinned PyTorch and under the release that is named.
# Usage: scripts/test-torch.sh VERSION [PYTEST ARGUMENTS...]
set -euo pipefail
cd "$(dirname "$0")/.."

other=${1:?Name a release of PyTorch, as in: make test-torch TORCH=2.14.1}
shift
rm -rf build/tested-wheel
scripts/build-wheel.sh python3 build/tested-wheel

for torch in "$(grep '^torch' requirements/torch.txt)" "torch==$other"; do
  home=build/${torch/==/-}
  [[ -x $home/bin/pip ]] || python3 -m venv "$home"
  "$home/bin/pip" install --quiet "$torch"
  "$home/bin/pip" install --quiet -r requirements/build.txt -r requirements/test.txt
  "$home/bin/pip" install --quiet --force-reinstall --no-deps build/tested-wheel/*.whl
  echo "== $torch =="
  # The C++ programs are built against the pinned LibTorch.
  PATH="$PWD/$home/bin:$PATH" python -m pytest -q -m "not exhaustive" \
    --ignore tests/python/test_cpp.py --ignore tests/python/test_docs.py -k "not cpp_examples" "$@"
done
