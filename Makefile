# make            sets up .venv and builds the library and the `qmill` command
# make run        also answers PROMPT with MODEL
# make test       runs every test; those for the GPU are skipped without one
# make gpu-test   runs the GPU tests of an existing build, offline; FILTER picks some by name
# make test-arm   tests the NEON kernels under qemu
# make sanitize   runs the C++ tests on the CPU under ASan and UBSan, and then under TSan
# make dist       builds the sdist, and from it the wheel for every GPU in RELEASE_ARCHS
# make lint       checks layout, types, layers and likely bugs;  make format  mends the layout
#
# CUDA_ARCHS is auto (this machine's GPU, if any), none, or a list such as "80;90a".

CUDA_ARCHS ?= auto
RELEASE_ARCHS ?= 75;80;90a;120;80-ptx
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct --quant Q8_0
PROMPT ?= Explain in two sentences why the sky is blue.
FILTER ?=
WERROR ?= OFF
BUILD ?= build
VENV ?= .venv
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-19

export PATH := $(abspath $(VENV))/bin:$(PATH)
export PROMPT
GTEST := /usr/src/googletest/googletest
PYTHON := $(VENV)/bin/python
SOURCES = $(shell git ls-files -co --exclude-standard '*.h' '*.cpp' '*.cuh' '*.cu')
# The package is installed in place and without its library, which CMake builds in $(BUILD).
PIP_INSTALL := $(PYTHON) -m pip install --quiet --disable-pip-version-check \
	--config-settings wheel.cmake=false --editable
WITH_PYTHON := '-DPython_EXECUTABLE=$(abspath $(PYTHON))'
CONFIGURE := $(VENV)/bin/cmake --preset release -B $(BUILD) '-DQMILL_CUDA_ARCHS=$(CUDA_ARCHS)' \
	-DQMILL_WERROR=$(WERROR) -DQMILL_BUILD_PYTHON=ON $(WITH_PYTHON)

.PHONY: all run test gpu-test test-arm sanitize dist lint format configure-tests gtest clean
.NOTPARALLEL:

all: $(VENV)/.build
	$(CONFIGURE)
	$(VENV)/bin/cmake --build $(BUILD) --target qmill_ffi
	$(VENV)/bin/cmake --install $(BUILD) --component python --prefix python

run: all
	$(VENV)/bin/qmill run $(MODEL) -p "$$PROMPT" -n 200 --temp 0 </dev/null

test: $(VENV)/.test configure-tests all
	$(VENV)/bin/cmake --build $(BUILD)
	$(BUILD)/tests/cpp/qmill_tests --gtest_brief=1
	QMILL_BUILD_DIR=$(BUILD) $(PYTHON) -m pytest

# Uses .venv's Python if there is one, and else the system's. Both suites run whatever fails.
gpu-test: export QMILL_REQUIRE_GPU = 1
gpu-test: export HF_HUB_OFFLINE = 1
gpu-test: export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-test:
	@test -x $(BUILD)/tests/cpp/qmill_tests || { echo 'error: build first, with `make test`' >&2; exit 1; }
	@python3 -c 'import sys, qmill._native as n; n.keep_torch_out(); \
		sys.exit(None if n.library().cuda_device_count() else "error: this build finds no GPU")'
	$(BUILD)/tests/cpp/qmill_tests --gtest_brief=1 \
		--gtest_filter='*$(FILTER)*cuda*:*cuda*$(FILTER)*'; cpp=$$?; \
	python3 -m pytest -m gpu $(if $(FILTER),-k '$(FILTER)'); python=$$?; \
	test $$cpp = 0 && { test $$python = 0 || test $$python = 5; } # 5: the filter chose nothing.

test-arm:
	@scripts/install_packages.sh g++-aarch64-linux-gnu qemu-user googletest
	mkdir -p build-arm
	aarch64-linux-gnu-g++ -std=c++20 -O1 -Wall -Wextra -Wno-psabi -Werror -DQMILL_EXPECT_NEON \
		-Iinclude -Isrc -Itests/cpp -isystem $(GTEST) -isystem $(GTEST)/include \
		$(GTEST)/src/gtest-all.cc $(GTEST)/src/gtest_main.cc tests/cpp/cpu_kernels_test.cpp \
		src/cpu/matmul/kernels_*.cpp src/cpu/simd/isa.cpp src/formats/list.cpp \
		-o build-arm/cpu_kernels_test
	qemu-aarch64 -L /usr/aarch64-linux-gnu build-arm/cpu_kernels_test

# The thread sanitizer is slow, so it takes the tests that spread each op and model over threads.
sanitize: $(VENV)/.build gtest
	for preset in asan tsan; do \
		$(VENV)/bin/cmake --preset $$preset $(WITH_PYTHON) && \
		$(VENV)/bin/cmake --build --preset $$preset --target qmill_tests || exit; \
	done
	build-asan/tests/cpp/qmill_tests --gtest_brief=1
	build-tsan/tests/cpp/qmill_tests --gtest_brief=1 --gtest_filter='*Thread*:*.Random*:EngineTest.*'

dist: $(VENV)/.build
	$(PYTHON) -m build '--config-setting=cmake.define.QMILL_CUDA_ARCHS=$(RELEASE_ARCHS)'

lint: $(VENV)/.lint configure-tests
	@command -v $(CLANG_FORMAT) >/dev/null || scripts/install_packages.sh $(CLANG_FORMAT)
	@command -v $(CLANG_TIDY) >/dev/null || scripts/install_packages.sh $(CLANG_TIDY)
	$(PYTHON) scripts/check_layers.py
	@$(CLANG_FORMAT) --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	run-$(CLANG_TIDY) -quiet -p $(BUILD) '\.cpp$$'

format: $(VENV)/.lint
	@$(CLANG_FORMAT) -i $(SOURCES)
	$(VENV)/bin/ruff check --fix-only
	$(VENV)/bin/ruff format

configure-tests: $(VENV)/.build gtest
	$(CONFIGURE) -DQMILL_BUILD_TESTS=ON

gtest:
	@echo '#include <gmock/gmock.h>' | $(CXX) -std=c++20 -x c++ -E - >/dev/null 2>&1 || \
		scripts/install_packages.sh libgtest-dev libgmock-dev

clean:
	rm -rf build build-* python/qmill/*.so

$(PYTHON):
	@python3 -c 'import ensurepip' 2>/dev/null || scripts/install_packages.sh python3-venv
	python3 -m venv $(VENV)

# Each file records that the extra of its name is installed.
$(VENV)/.build $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(PYTHON)
	$(PIP_INSTALL) '.[$*]'
	@touch $@
