PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TORCH := $(shell grep '^torch==' requirements-dev.txt)
# Their own requirements would bring in the CUDA build of FBGEMM.
PEERS := fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0

.PHONY: demo test test-all test-exhaustive test-versions test-sanitized lint bench gpu-check

demo: $(VENV)/.package-installed
	$(BIN)/python examples/demo.py

# Threads that spin while they wait would starve the other worker.
test: $(VENV)/.tools-installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 -m "not slow and not exhaustive"

test-all: $(VENV)/.tools-installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 -m "slow and not exhaustive"

test-exhaustive: $(VENV)/.tools-installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 -m exhaustive

test-versions:
	scripts/test-versions

test-sanitized: $(VENV)/.tools-installed
	PYTHON=$(BIN)/python scripts/test-sanitized

lint: $(VENV)/.tools-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.tools-installed
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install $(TORCH) --editable .
	touch $@

$(VENV)/.tools-installed: requirements-dev.txt $(VENV)/.package-installed
	$(BIN)/pip install --requirement requirements-dev.txt
	$(BIN)/pip install --no-deps $(PEERS)
	touch $@

# Uses the machine's own torch, Triton, pytest and pytest-xdist, and no network. See docs/gpu.md.
STAGE ?=
OUT ?= gpu-logs
DEVICE ?= cuda

gpu-check:
	@$(PYTHON) -P scripts/gpu_check.py $(STAGE) --logs "$(OUT)" --device $(DEVICE) $(OPTIONS)
