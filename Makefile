PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TORCH := $(shell grep '^torch==' requirements-dev.txt)
# Their own requirements would bring in the CUDA build of FBGEMM.
PEERS := fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0

.PHONY: demo test test-versions test-sanitized lint bench gpu-check

demo: $(VENV)/.package-installed
	$(BIN)/python examples/demo.py

# Threads that spin while they wait would starve the other worker.
test: $(VENV)/.tools-installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 -m "not slow"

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

# Uses the machine's own torch, Triton and pytest, and no network. The time limits add up to 8 minutes.
GPU_RESULT := gpu-check.txt
NEED_HYPOTHESIS = $(shell grep -rlE --include='test_*.py' '^(from|import) hypothesis' tests)

WORKERS = $(shell $(PYTHON) -P -c 'import xdist' 2> /dev/null && echo -n 8)

gpu-check:
	@timeout 25 $(PYTHON) -P -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || \
		{ echo "gpu-check needs a CUDA GPU, and a CUDA build of torch in $(PYTHON). It found none." >&2; exit 1; }
	@site=$$(mktemp -d); trap 'rm -rf "$$site"' EXIT; failed=0; \
	export PYTHONPATH="$$site$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONUNBUFFERED=1; \
	step() { \
		limit=$$1; shift; echo "== $$*"; timeout --kill-after=5 $$limit $(PYTHON) -P "$$@"; status=$$?; \
		echo "== exit status $$status (124 or 137: stopped after $$limit s)"; [ $$status = 0 ] || failed=1; \
	}; \
	{ \
		step 20 -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$$site" .; \
		step 210 -m pytest -m gpu $(WORKERS) --verbose --tb=short $(addprefix --ignore=,$(NEED_HYPOTHESIS)); \
		PYTHONPATH="benchmarks:$$PYTHONPATH"; \
		step 210 benchmarks/run.py --device cuda --seconds 0.5 --stock-limit 0; \
	} > $(GPU_RESULT) 2>&1; \
	cat $(GPU_RESULT); exit $$failed
