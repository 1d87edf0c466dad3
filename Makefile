PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCHES ?= torch==2.8.0 torch==2.11.0 torch
PYTEST := pytest -q --numprocesses auto --dist worksteal

.PHONY: demo test test-long test-runtime test-releases lint test-torch

demo: $(VENV)/installed
	$(BIN)/python tools/sync.py
	$(BIN)/python examples/quick_start.py
	$(BIN)/python examples/train_lightning.py

test: $(VENV)/installed
	PYTHONPATH=src $(BIN)/python -m $(PYTEST) -m "not long and not releases"

# The sweeps, the examples and the runs on several ranks. CI runs these as well.
test-long: $(VENV)/installed
	PYTHONPATH=src $(BIN)/python -m $(PYTEST) -m long

# The runtime alone, without the tool's tests or the slow ones.
test-runtime: $(VENV)/installed
	PYTHONPATH=src $(BIN)/python -m $(PYTEST) -m "not slow and not long" --ignore tests/tooling

# The runtime's tests again, with graph.py generated from each other supported release of TE.
test-releases: $(VENV)/installed
	PYTHONPATH=src $(BIN)/python -m $(PYTEST) -m releases tests/tooling

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src:tools:. $(BIN)/lint-imports --no-cache

# The runtime's tests on the oldest supported torch, the one that the GPU tests use, and the newest.
test-torch: $(VENV)/installed
	for torch in $(TORCHES); do \
	    PYTHONPATH=src $(BIN)/uv run --no-project --isolated --refresh-package torch \
	        --with "$$torch" --with numpy,pytest,pytest-xdist,hypothesis,expecttest \
	        python -m $(PYTEST) || exit; \
	done

# TORCH picks a build, as in `make demo TORCH=torch==2.13.0`.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
