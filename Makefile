# Every target does its own set-up, in .venv and build/. CONTRIBUTING.md describes them.
PYTHON ?= python3
CUDAARCHS ?= 75-real;80-real;90-real;100-real;120
VENV := .venv
BUILD := build
# What becomes of each >= in pyproject.toml's requirements.
AT_LEAST := >=
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet
PYTEST := $(VENV)/bin/pytest --numprocesses=auto --maxprocesses=4 --quiet

CXX_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := $(CXX_SOURCES) CMakeLists.txt $(shell find csrc tests -name CMakeLists.txt -o -name '*.cmake') \
	tests/interpreter/listing.py
EDITABLE := $(PIP) --no-build-isolation --no-deps --editable . --config-settings=build-dir=$(BUILD)/package
# Without a GPU the demo has no use for the CUDA kernels, which take minutes to build.
DEMO_CUDA := $(or $(CPFAST_CUDA),$(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo AUTO || echo OFF))
PACKAGE := $(VENV)/.package-cuda-$(DEMO_CUDA)

.PHONY: demo test lint format docs benchmark check-sanitizers check-neon check-install check-oldest wheel

demo: $(PACKAGE)
	$(VENV)/bin/cpfast study --preset quick --out runs/demo

test: $(VENV)/.package-and-emulator
	$(PYTEST)
	CPFAST_TEST_MACHINE_CODE=80 $(PYTEST) -m emulated
	CPFAST_TEST_MACHINE_CODE=90 $(PYTEST) -m emulated

lint: $(VENV)/.dependencies
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.dependencies
	$(VENV)/bin/ruff check --fix-only
	$(VENV)/bin/ruff format
	@$(VENV)/bin/clang-format -i $(CXX_SOURCES)

docs: $(VENV)/.dependencies
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/mkdocs build

benchmark: $(PACKAGE) $(VENV)/.dependencies
	$(VENV)/bin/python benchmarks/kernels.py --out runs/benchmarks

# $(1) is the build folder, and $(2) has CMake's options.
define build_native_check
	cmake -S . -B $(1) -G Ninja -DCPFAST_NATIVE_CHECK=ON -DCPFAST_WERROR=ON --log-level=WARNING $(2)
	MAKEFLAGS= cmake --build $(1) -- --quiet
endef

check-sanitizers: $(VENV)/.dependencies
	$(call build_native_check,build/sanitizers,-DCMAKE_CXX_FLAGS_RELEASE='-O1 -g1' \
		-DCMAKE_CXX_FLAGS='-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all')
	build/sanitizers/tests/native/check_kernels

check-neon: $(VENV)/.dependencies
	$(call build_native_check,build/neon,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/tests/native/check_kernels

check-install: $(VENV)/.dependencies
	tests/check_install.sh

# neuraloperator 0.3.0 imports two packages that it does not ask for.
check-oldest:
	$(MAKE) test VENV=build/oldest/venv BUILD=build/oldest AT_LEAST=== CPFAST_CUDA=OFF \
		CPFAST_EMULATOR_DIR=$(CURDIR)/build/oldest/emulator ALSO='wandb torch-harmonics==0.6.5'

wheel: $(VENV)/.dependencies
	rm -rf build/unrepaired
	CPFAST_CUDA=ON CUDAARCHS='$(CUDAARCHS)' $(VENV)/bin/python -m build --wheel --no-isolation \
		--outdir build/unrepaired --config-setting=build-dir=build/wheel
	auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/unrepaired/*.whl

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Installs the requirements that $(1) lists, as Python in which t is pyproject.toml and p its [project].
# Python compiles the few modules that are imported, which is quicker than compiling them all.
define install_requirements
	@$(VENV)/bin/python -c 'import tomllib; t = tomllib.load(open("pyproject.toml", "rb")); \
		p = t["project"]; print(*$(1), sep="\n")' | sed 's/>=/$(AT_LEAST)/' > $@.txt
	$(PIP) --no-compile --requirement $@.txt $(ALSO)
	@touch $@
endef

# What it takes to build and run the package.
$(VENV)/.essentials: pyproject.toml | $(VENV)/bin/python
	$(call install_requirements,p["dependencies"] + t["build-system"]["requires"] + ["cmake>=3.24"] + ["ninja"])

$(VENV)/.dependencies: $(VENV)/.essentials
	$(call install_requirements,p["dependencies"] + [r for extra in p["optional-dependencies"].values() for r in extra])

$(PACKAGE): $(VENV)/.essentials $(BUILD_INPUTS)
	@rm -f $(VENV)/.package-*
	CPFAST_CUDA=$(DEMO_CUDA) $(EDITABLE) --config-settings=cmake.define.CPFAST_EMULATOR=OFF
	@touch $@

$(VENV)/.package-and-emulator: $(VENV)/.dependencies $(BUILD_INPUTS)
	@rm -f $(VENV)/.package-*
	CPFAST_CUDA=$(or $(CPFAST_CUDA),AUTO) $(EDITABLE) --config-settings=cmake.define.CPFAST_EMULATOR=ON \
		--config-settings=cmake.define.CPFAST_EMULATOR_DIR=$(CURDIR)/$(BUILD)/emulator
	@touch $@ $(PACKAGE)
