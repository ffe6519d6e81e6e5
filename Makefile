# Every target but gpu-check does its own set-up. It needs Python 3.11 or newer and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT ?= Write a Python function that merges two sorted lists, and explain how it works.

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
# tests/speculators_oracle.py says why it is outside the lock.
ORACLE := speculators==0.9.0
# Outside the lock, since a CUDA build of torch brings the one that it needs.
TRITON := 'triton>=3.6,<3.10; sys_platform == "linux"'
# Prints one list of pyproject.toml, given its table and its key.
LIST := $(BIN)/python -c 'import sys, tomllib; table, key = sys.argv[1:]; \
	print(*tomllib.load(open("pyproject.toml", "rb"))[table][key], sep="\n")'
WITH_TOOLS := PATH="$(abspath $(BIN)):$$PATH"
BUILD_OPTIONS := --no-deps --no-build-isolation --config-settings=build-dir=build/editable
NATIVE := CMakeLists.txt $(shell find csrc -type f)

.PHONY: run tools kernels packages setup test gpu-check lint format lock

run: $(VENV)/.built
	$(BIN)/paceline generate $(MODEL) "$(PROMPT)" --quantization int8 --temperature 0 --max-tokens 400

tools: $(VENV)/.tools

# Compiles what setup will install. It changes nothing in the environment, so it may run beside `make packages`.
kernels: tools
	$(WITH_TOOLS) $(BIN)/pip wheel --quiet --disable-pip-version-check $(BUILD_OPTIONS) --wheel-dir build/wheel .

# Everything that test and lint download from the package index.
packages: $(VENV)/.dev

setup: packages $(VENV)/.built

# The files start in the order that tests/conftest.py gives them.
test: setup
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

# With this Python's own torch, triton, transformers and pytest. It installs and compiles nothing.
gpu-check:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch finds no CUDA device")'
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu_check $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: packages
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Keeps the versions in the lock, and adds what pyproject.toml now needs. Delete a line to upgrade it.
lock: packages
	$(INSTALL) --constraint requirements.lock --no-build-isolation --config-settings=build-dir=build/editable --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -Ev '^(nvidia-|cuda-|triton|speculators)' > $(VENV)/lock
	mv $(VENV)/lock requirements.lock

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# What building needs, in the lock's versions.
$(VENV)/.tools: requirements.lock | $(BIN)/pip
	$(LIST) build-system requires > $(VENV)/requirements
	$(INSTALL) --constraint requirements.lock --requirement $(VENV)/requirements cmake ninja
	touch $@

# What running needs.
$(VENV)/.installed: $(VENV)/.tools
	@echo "Installing Paceline's requirements into $(VENV)"
	$(LIST) project dependencies > $(VENV)/requirements
	$(INSTALL) --constraint requirements.lock --requirement $(VENV)/requirements
	touch $@

$(VENV)/.dev: $(VENV)/.tools
	@echo "Installing the locked packages into $(VENV)"
	$(INSTALL) --requirement requirements.lock
	$(INSTALL) $(TRITON)
	$(INSTALL) --no-deps $(ORACLE)
	touch $(VENV)/.installed $@

$(VENV)/.built: $(VENV)/.installed pyproject.toml $(NATIVE)
	@echo "Compiling the kernels"
	$(WITH_TOOLS) $(INSTALL) $(BUILD_OPTIONS) --editable .
	touch $@
