# Every target does its own set-up, in .venv and build/. CONTRIBUTING.md describes them.
PYTHON ?= python3
CUDAARCHS ?= 75-real;80-real;90-real;100-real;120
VENV := .venv
BUILD := build
# What becomes of each >= in pyproject.toml's requirements.
AT_LEAST := >=
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet
PYTEST := $(VENV)/bin/pytest --quiet
WORKERS := --numprocesses=auto --maxprocesses=4

# So the compiler works while pip installs torch. Several goals run in turn, as they were typed.
ifeq ($(MAKELEVEL)$(word 2,$(MAKECMDGOALS)),0)
MAKEFLAGS += --jobs=2
endif

CXX_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := $(CXX_SOURCES) CMakeLists.txt $(shell find csrc tests -name CMakeLists.txt -o -name '*.cmake') \
	tests/interpreter/listing.py
# Ninja would take make's limit of jobs for its own.
EDITABLE := MAKEFLAGS= $(PIP) --no-build-isolation --no-deps --editable . \
	--config-settings=build-dir=$(BUILD)/package
# Without a GPU the demo has no use for the CUDA kernels, which take minutes to build.
DEMO_CUDA := $(or $(CPFAST_CUDA),$(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo AUTO || echo OFF))
PACKAGE := $(VENV)/.package-cuda-$(DEMO_CUDA)

.PHONY: demo build test test-slow lint format docs benchmark wheel \
	check-sanitizers check-neon check-clang check-install check-oldest

demo: $(PACKAGE) $(VENV)/.essentials
	$(VENV)/bin/cpfast study --preset quick --out runs/demo

build: $(VENV)/.package-and-emulator $(VENV)/.dependencies

test: build
	$(PYTEST) $(WORKERS) -m 'not slow'

# Each of two workers runs the emulated tests on one architecture's machine code. Such tests take
# the fixture `backend` or the mark `emulated`, so the other files are not collected.
test-slow: build
	$(PYTEST) $(WORKERS) -m slow
	$(PYTEST) -m emulated --dist=each $(foreach n,80 90,--tx=popen//id=sm_$(n)//env:CPFAST_TEST_MACHINE_CODE=$(n)) \
		$$(grep -rlwE 'backend|emulated' tests --include='test_*.py' | sort)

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

# Builds tests/native in a folder of the target's name. $(1) has CMake's options.
define build_native_check
	cmake -S . -B build/$@ -G Ninja -DCPFAST_NATIVE_CHECK=ON -DCPFAST_WERROR=ON --log-level=WARNING $(1)
	MAKEFLAGS= cmake --build build/$@ -- --quiet
endef

check-sanitizers: $(VENV)/.tools
	$(call build_native_check,-DCPFAST_BINDINGS=OFF -DCPFAST_CPU_SETS=runnable -DCMAKE_CXX_FLAGS_RELEASE='-Og -g1' \
		-DCMAKE_CXX_FLAGS='-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all')
	build/$@/tests/native/check_kernels

check-neon: $(VENV)/.tools
	$(call build_native_check,-DCPFAST_BINDINGS=OFF -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/$@/tests/native/check_kernels

# Clang's build has no OpenMP, as on a Mac. CLANG_FLAGS=-O3 takes four times as long to compile.
CLANG_FLAGS := -O0
check-clang: $(VENV)/.tools
	export CPFAST_CUDA=OFF; $(call build_native_check,-DCMAKE_CXX_COMPILER=clang++ \
		-DCMAKE_CXX_FLAGS_RELEASE='$(CLANG_FLAGS)' -DPython_EXECUTABLE=$(CURDIR)/$(VENV)/bin/python \
		-Dpybind11_DIR="$$($(VENV)/bin/python -m pybind11 --cmakedir)")
	build/$@/tests/native/check_kernels

check-install: $(VENV)/.dependencies
	MAKEFLAGS= tests/check_install.sh

# The oldest neuraloperator and dask import packages that they do not ask for, and the oldest xarray
# predates pandas 3.
OLDEST := VENV=build/oldest/venv BUILD=build/oldest AT_LEAST=== CPFAST_CUDA=OFF \
	CPFAST_EMULATOR_DIR=$(CURDIR)/build/oldest/emulator ALSO='wandb torch-harmonics==0.6.5 pandas==2.2.3 pyarrow==17'
check-oldest:
	$(MAKE) test $(OLDEST)
	$(MAKE) test-slow $(OLDEST)

wheel: $(VENV)/.dependencies
	rm -rf build/unrepaired
	MAKEFLAGS= CPFAST_CUDA=ON CUDAARCHS='$(CUDAARCHS)' $(VENV)/bin/python -m build --wheel --no-isolation \
		--outdir build/unrepaired --config-setting=build-dir=build/wheel
	auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/unrepaired/*.whl

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Installs the requirements that $(1) lists, as Python in which t is pyproject.toml and p its [project].
# Python compiles the few modules that are imported, which is quicker than compiling them all.
define install_requirements
	@$(VENV)/bin/python -c 'import tomllib; t = tomllib.load(open("pyproject.toml", "rb")); \
		p = t["project"]; print(*$(1), sep="\n")' | sed 's/>=/$(AT_LEAST)/' > $@.txt
	$(PIP) --no-compile --requirement $@.txt $(2)
	@touch $@
endef

# What it takes to compile. The interpreter's listings need NVIDIA's disassemblers.
$(VENV)/.tools: pyproject.toml | $(VENV)/bin/python
	$(call install_requirements,t["build-system"]["requires"] + ["cmake>=3.24"] + ["ninja"] \
		+ [r for r in p["optional-dependencies"]["dev"] if r.startswith("nvidia-")])

$(VENV)/.essentials: $(VENV)/.tools
	$(call install_requirements,p["dependencies"],$(ALSO))

$(VENV)/.dependencies: $(VENV)/.essentials
	$(call install_requirements,p["dependencies"] + [r for extra in p["optional-dependencies"].values() for r in extra],$(ALSO))

# For this processor alone, which takes a third of the time.
$(PACKAGE): $(VENV)/.tools $(BUILD_INPUTS)
	@rm -f $(VENV)/.package-*
	CPFAST_CUDA=$(DEMO_CUDA) $(EDITABLE) --config-settings=cmake.define.CPFAST_EMULATOR=OFF \
		--config-settings=cmake.define.CPFAST_CPU_SETS=widest
	@touch $@

$(VENV)/.package-and-emulator: $(VENV)/.tools $(BUILD_INPUTS)
	@rm -f $(VENV)/.package-*
	CPFAST_CUDA=$(or $(CPFAST_CUDA),AUTO) $(EDITABLE) --config-settings=cmake.define.CPFAST_EMULATOR=ON \
		--config-settings=cmake.define.CPFAST_EMULATOR_DIR=$(CURDIR)/$(BUILD)/emulator \
		--config-settings=cmake.define.CPFAST_CPU_SETS=all
	@touch $@ $(PACKAGE)
