PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
CUDA_FILES = $(shell find overlap -name '*.cu' -o -name '*.cuh')

.PHONY: run test lint format

# Trains on every GPU, or else on 2 CPU ranks. Settings go in ARGS: make run ARGS=train.steps=500
run: $(READY)
	$(BIN)/overlap train --nproc auto $(ARGS)

test: $(READY)
	$(BIN)/pytest -q $(ARGS)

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
