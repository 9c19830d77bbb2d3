PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NEWEST ?= .venv-newest
EXTRAS ?= dev
CUDA_FILES = $(shell find overlap tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
# tests/conftest.py chooses the number of workers. ARGS=-n0 runs the tests in one process.
TESTING := -q -n auto --dist loadfile --no-loadscope-reorder

.PHONY: run test test-newest newest lint format

# Trains on every GPU, or else on 2 CPU ranks. Settings go in ARGS: make run ARGS=train.steps=500
run: $(READY)
	$(BIN)/overlap train --nproc auto $(ARGS)

# The tests start Python dozens of times, and each would compile the package again.
test test-newest: export PYTHONDONTWRITEBYTECODE :=

test: $(READY)
	$(BIN)/pytest $(TESTING) $(ARGS)

# The same tests, on the latest release of every dependency. On a GPU, add EXTRAS=dev,cu13.
test-newest: newest
	$(NEWEST)/bin/pytest $(TESTING) $(ARGS)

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
