# Each target does its own set-up: system packages, .venv and the build.
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

CCACHE = $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache)
CONFIGURE = $(BIN)/cmake -G Ninja --log-level=WARNING $(CCACHE)
JOBS ?= $(shell nproc)
PYTHON ?= python3

.PHONY: build build-offline offline package wheel demo test test-all test-architectures test-torch test-gpu test-aarch64 test-sanitizers fuzz record-release lint format bench bench-gpu setup clean

# The files are compiled one by one, for quick rebuilds and for clang-tidy.
build: setup
	@test -f build/dev/build.ninja || $(CONFIGURE) -S . -B build/dev -DPython_EXECUTABLE=$(BIN)/python \
		-DHEADRACE_PYTHON=ON -DHEADRACE_TESTS=ON -DHEADRACE_BENCHMARKS=ON -DHEADRACE_UNITY=OFF
	$(BIN)/cmake --build build/dev -j $(JOBS) --target headrace_program _engine_stub $(TARGETS)
	@install -C build/dev/cli/headrace $(BIN)/headrace
	@cp -ru build/dev/share $(BIN)/..

# Installs the C++ package into build/prefix, and builds the examples and the adapter's tests against it.
PREFIX := $(CURDIR)/build/prefix
TORCH_CMAKE = $(wildcard $(CURDIR)/.venv/lib/python3*/site-packages/torch/share/cmake)
package: build
	$(call project,.,package,-DHEADRACE_LIBTORCH=ON -DHEADRACE_UNITY=OFF -DCMAKE_PREFIX_PATH=$(TORCH_CMAKE))
	$(BIN)/cmake --install build/package --prefix $(PREFIX) >/dev/null
	$(call project,examples/cpp,examples,-DCMAKE_PREFIX_PATH=$(PREFIX))
	$(call project,tests/libtorch,libtorch-tests,-DCMAKE_PREFIX_PATH=$(PREFIX))

define project
	@test -f build/$(2)/build.ninja || $(CONFIGURE) -S $(1) -B build/$(2) $(3) -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(BIN)/cmake --build build/$(2) -j $(JOBS)
endef

setup:
	@scripts/setup.sh $(GROUPS)

wheel: GROUPS = wheel
wheel: setup
	scripts/build-wheel.sh "$(PYTHON)" "$(or $(DIST),dist)"

demo: build
	$(BIN)/python scripts/demo.py

# Two files of tests run at a time. OpenMP's idle threads must then sleep soon, or they take the other's cores.
PYTEST = GOMP_SPINCOUNT=1000 $(BIN)/python -m pytest -q -n 2 --dist loadfile
# The region in the first release's record asks for an executable stack, which glibc refuses from 2.41 on.
LIBTORCH_TESTS = GLIBC_TUNABLES=glibc.rtld.execstack=2 build/libtorch-tests/libtorch_tests --gtest_brief=1
test test-all: TARGETS = engine_tests
test test-all: GROUPS = test
test: package
	build/dev/tests/engine_tests --gtest_brief=1
	$(LIBTORCH_TESTS)
	$(PYTEST) -m "not exhaustive"

test-all: package
	HEADRACE_EXHAUSTIVE=1 build/dev/tests/engine_tests --gtest_brief=1
	$(LIBTORCH_TESTS)
	HEADRACE_EXHAUSTIVE=1 $(PYTEST)

test-architectures: GROUPS = test
test-architectures: build
	$(BIN)/python -m pytest -q tests/python/test_architectures.py

test-torch: GROUPS = wheel
test-torch: setup
	scripts/test-torch.sh $(TORCH)

offline: setup
	scripts/gather-offline.sh $(HOST_PYTHON)

# With offline/, the GPU checks install nothing. They use the host's own Python packages, and what was gathered there.
ifeq ($(wildcard offline/wheels),)
GPU_BIN := $(BIN)
test-gpu bench-gpu: GROUPS = test
test-gpu bench-gpu: build
else
GPU_BIN := $(CURDIR)/build/offline/venv/bin
test-gpu bench-gpu: build-offline
endif

build-offline:
	@test -f build/offline/build.ninja || { $(PYTHON) scripts/setup-offline.py build/offline/venv && \
		cmake -G Ninja --log-level=WARNING $(CCACHE) -S . -B build/offline -DHEADRACE_PYTHON=ON \
		-DPython_EXECUTABLE=$(GPU_BIN)/python \
		-DCMAKE_PREFIX_PATH="$(CURDIR)/offline/usr;$(CURDIR)/offline/usr/lib/x86_64-linux-gnu/cmake"; }
	cmake --build build/offline -j $(JOBS) --target headrace_program _engine
	@install -C build/offline/cli/headrace $(GPU_BIN)/headrace
	@cp -ru build/offline/share $(GPU_BIN)/..

# DEVICE=toy rehearses both on the stand-in device. Each file has a process of its own, since one fault can end all use
# of a GPU, and all run whichever fails.
DEVICE ?= real
GPU_PYTEST = HEADRACE_TEST_DEVICE=$(DEVICE) $(GPU_BIN)/python -m pytest -q --tb=short --timeout 240
test-gpu:
	status=0; for file in tests/python/on_device*.py; do $(GPU_PYTEST) $$file || status=1; done; \
	$(GPU_PYTEST) tests/python/test_device*.py \
		-k "$(if $(filter toy,$(DEVICE)),training and on_stand_in,on_real_devices)" && exit $$status

# The first processor has the dot-product instructions, and the second has none.
test-aarch64: GROUPS = aarch64
test-aarch64: setup
	scripts/highway-source.sh
	$(call project,.,aarch64,--toolchain cmake/aarch64.cmake -DHEADRACE_TESTS=ON -DHEADRACE_PROGRAM=OFF)
	for processor in neoverse-n1 cortex-a53; do \
		qemu-aarch64 -cpu $$processor -L /usr/aarch64-linux-gnu build/aarch64/tests/engine_tests --gtest_brief=1 || exit; \
	done

# OpenMP's runtime is not built for the thread sanitizer, and gives false reports.
test-sanitizers: setup
	$(call sanitized,address,-DHEADRACE_SANITIZE=address$(COMMA)undefined)
	$(call sanitized,thread,-DHEADRACE_SANITIZE=thread -DHEADRACE_OPENMP=OFF)

COMMA := ,
define sanitized
	$(CONFIGURE) -S . -B build/$(1) $(2) -DHEADRACE_TESTS=ON -DHEADRACE_PROGRAM=OFF -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_CXX_FLAGS=-g1
	$(BIN)/cmake --build build/$(1) -j $(JOBS)
	TSAN_OPTIONS="halt_on_error=1 die_after_fork=0" setarch -R build/$(1)/tests/engine_tests --gtest_brief=1
endef

# What it finds goes into tests/fuzz/corpus, which the engine's tests replay. The check of virtual calls is
# off, since the codecs come from the ordinary build.
FUZZ_SECONDS ?= 120
fuzz: build
	scripts/setup.sh fuzz
	mkdir -p build/fuzz/corpus
	clang++ -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all \
		-Iinclude -Isrc -lfmt \
		tests/fuzz/fuzzer.cpp src/checkpoint/header.cpp src/checkpoint/json.cpp src/checkpoint/naming.cpp \
		src/checkpoint/gguf_header.cpp src/checkpoint/encoded_tensors.cpp \
		src/base/dtype.cpp src/formats/*.cpp src/base/text.cpp src/base/unicode.cpp \
		build/dev/src/libheadrace_static.a -lhwy -l:libgomp.so.1 -o build/fuzz/fuzzer
	build/fuzz/fuzzer -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=tests/fuzz/corpus/ build/fuzz/corpus tests/fuzz/corpus

# Writes tests/releases/NAME, the record of what this checkout promises to later ones.
record-release: GROUPS = test record
record-release: package
	PYTHONPATH=tests $(BIN)/python -m releases.recording $(or $(NAME),$(error Name the release, as in NAME=0_2_0))

lint format: GROUPS = test lint
lint: package
	scripts/lint.sh

format: setup
	scripts/lint.sh --fix

bench: TARGETS = all
bench: GROUPS = test bench
bench: package
	$(BIN)/python -m benchmarks --runs $(or $(RUNS),1) $(SUITES)

bench-gpu:
	HEADRACE_TEST_DEVICE=$(DEVICE) $(GPU_BIN)/python -m benchmarks --runs $(or $(RUNS),1) gpu gpu_training

clean:
	rm -rf build python/headrace/_engine.*
