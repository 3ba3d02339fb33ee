PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEERS := .venv-peers

.PHONY: run test test-unit test-reasoning lint format check bench gpu-check census schema keys tours screens screenshot wheel-check

run: $(VENV)/.ready
	@$(BIN)/decision-explorer $(ARGS)

test: $(VENV)/.ready
	$(BIN)/python -m compileall -q explorer
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --ignore tests/reasoning_model $(ARGS)

# Tests that load no model.
test-unit: $(VENV)/.ready
	$(BIN)/pytest tests/unit $(ARGS)

# On SmolLM3-3B: a 6 GB download, and 20 GB of memory beside its float32 reference.
test-reasoning: $(VENV)/.ready
	$(BIN)/pytest tests/reasoning_model $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.ready
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Installs from a wheel and from the git URL, outside the checkout, and runs the main job there.
wheel-check: $(VENV)/.ready
	$(BIN)/python -m tests.scripts.installed

check: test lint wheel-check

# ARGS names the benchmarks to run; see docs/performance.md.
bench: $(VENV)/.ready $(PEERS)/.ready
	$(BIN)/python -m tests.benchmarks --peers $(PEERS)/bin/python $(ARGS)

# On a GPU host: compares every kernel and analysis with the CPU, then times the Qwen3-4B shape.
gpu-check: $(VENV)/.ready $(PEERS)/.ready
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "No CUDA GPU is visible.")'
	$(BIN)/pytest tests/unit/test_linear.py $(patsubst %,tests/integration/test_%.py,prepared_step device_parity backend)
	$(BIN)/python -m tests.benchmarks.gpu --peers $(PEERS)/bin/python

census: $(VENV)/.ready
	$(BIN)/python -m tests.scripts.census $(ARGS)

schema: $(VENV)/.ready
	$(BIN)/python -m tests.scripts.stored_schema

keys: $(VENV)/.ready
	$(BIN)/python -m tests.scripts.key_tables

tours: $(VENV)/.ready
	$(BIN)/python -m tests.scripts.tours $(ARGS)

screens: $(VENV)/.ready
	$(BIN)/python -m tests.scripts.screens

screenshot: $(VENV)/.ready
	$(BIN)/python -m tests.scripts.screenshot

$(VENV)/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is needed: make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

$(PEERS)/.ready: tests/benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --requirement $<
	@touch $@
