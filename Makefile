PYTHON ?= python3
VENV ?= .venv
CONFIG ?= configs/resnet50.yaml
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: run test lint accuracy zoo operators bench matrix

run: $(READY)
	$(BIN)/oomcheck run $(CONFIG)

test: $(READY)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check . tools/reference/compare
	$(BIN)/ruff format --check .
	$(BIN)/mypy

accuracy: $(READY)
	$(BIN)/python -m tools.accuracy

zoo: $(READY)
	$(BIN)/python -m tools.zoo.check

operators: $(READY)
	$(BIN)/python -m tools.operators.check

bench: $(READY)
	$(BIN)/python -m benchmarks

matrix: $(READY)
	$(BIN)/python -m tools.matrix

# The reference answers were recorded with these versions. The package itself pins nothing.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.14.1 torchvision==0.29.1
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/python -m compileall -q oomcheck
	touch $@
