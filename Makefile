# Each target does its own set-up, in .venv and build/. They need Python 3.10 or later and a C++20 compiler.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# With no GPU there is no need for GPU code, or for PyTorch in the demo.
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 GPU)
export BLOCKSCALE_CUDA_ARCHS ?= $(if $(HAS_GPU),,none)
BUILD := build/$(or $(subst $() ,-,$(BLOCKSCALE_CUDA_ARCHS)),present)

# Tests compare the Blackwell layouts with CuTe's. They need CUTLASS's headers, and none of its Python.
CUTLASS_VERSION := 4.2.0.0
CUTLASS := .venv/cutlass-$(CUTLASS_VERSION)
export CUTLASS_DIR := $(CURDIR)/$(CUTLASS)/cutlass_library/source

# One build folder serves the package and the C++ tests, so the kernels are compiled once.
install = $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=$(BUILD) $(2) '.$(1)'
C_SOURCES = $(shell git ls-files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh')

.PHONY: demo test memcheck lint format clean

demo: .venv/ready
	$(call install,$(if $(HAS_GPU),[torch]))
	$(BIN)/blockscale demo

test: .venv/ready $(if $(filter none,$(BLOCKSCALE_CUDA_ARCHS)),,$(CUTLASS))
	CMAKE_ARGS="$(CMAKE_FLAGS)" $(call install,[test],-Ccmake.define.BLOCKSCALE_TESTS=ON)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure
	$(BIN)/pytest

memcheck: .venv/ready
	$(call install,[test])
	tests/memcheck

lint: .venv/ready $(CUTLASS)
	$(call install,[test$(shell echo ,)lint])
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	.ci/tidy

format: .venv/ready
	$(call install,[lint])
	$(BIN)/clang-format -i $(C_SOURCES)
	$(BIN)/ruff format .

clean:
	rm -rf build .venv

.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=24' 'cmake>=3.25' ninja scikit-build-core 'apache-tvm-ffi<0.2'
	touch $@

$(CUTLASS): | .venv/ready
	$(BIN)/pip install --quiet --no-deps --target $@ nvidia-cutlass==$(CUTLASS_VERSION)
