PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCHES ?= torch==2.8.0 torch==2.11.0 torch

.PHONY: demo test lint test-torch

demo: $(VENV)/installed
	$(BIN)/python tools/sync.py
	$(BIN)/python examples/custom_framework_minimal.py

test: $(VENV)/installed
	PYTHONPATH=src $(BIN)/python -m pytest -q --numprocesses auto

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src:tools:. $(BIN)/lint-imports --no-cache

# The runtime's tests on the oldest supported torch, the one that the GPU tests use, and the newest.
test-torch: $(VENV)/installed
	for torch in $(TORCHES); do \
	    PYTHONPATH=src $(BIN)/uv run --no-project --isolated --refresh-package torch \
	        --with "$$torch" --with numpy,pytest,pytest-xdist,hypothesis \
	        python -m pytest -q --numprocesses auto || exit; \
	done

# TORCH picks a build, as in `make demo TORCH=torch==2.13.0`.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
