PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NEWEST ?= .venv-newest
EXTRAS ?= dev
CUDA_FILES = $(shell find overlap tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')

.PHONY: run test test-newest newest lint format

# Trains on every GPU, or else on 2 CPU ranks. Settings go in ARGS: make run ARGS=train.steps=500
run: $(READY)
	$(BIN)/overlap train --nproc auto $(ARGS)

test: $(READY)
	$(BIN)/pytest -q $(ARGS)

# The same tests, on the latest release of every dependency. On a GPU, add EXTRAS=dev,cu13.
test-newest: newest
	$(NEWEST)/bin/pytest -q $(ARGS)

newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet uv
	$(NEWEST)/bin/uv pip install --python $(NEWEST)/bin/python --upgrade --editable ".[$(EXTRAS)]"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CUDA_FILES)
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CUDA_FILES)

$(READY): pyproject.toml constraints.txt launch/setup_venv.py
	$(PYTHON) launch/setup_venv.py
	touch $@
