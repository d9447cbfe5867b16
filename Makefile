PYTHON ?= python3
VENV ?= .venv
CONFIG ?= configs/resnet50.yaml
BIN := $(VENV)/bin
READY := $(VENV)/.ready
BUILD_NATIVE := $(BIN)/python -m tools.build_native

.PHONY: run native test lint accuracy traps generated zoo operators frameworks manual bench matrix smoke

run: $(READY)
	$(BUILD_NATIVE) || echo "The C replay was not rebuilt. A check works without it."
	$(BIN)/oomcheck run $(CONFIG)

# Compiles only when a .c or .h file has changed. Unlike an installation, it fails on a compile error.
native: $(READY)
	$(BUILD_NATIVE)
	$(BIN)/python -m compileall -q oomcheck tools

test: native
	OOMCHECK_REQUIRE_NATIVE=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check . tools/reference/compare
	$(BIN)/ruff format --check .
	$(BIN)/mypy

accuracy: native
	$(BIN)/python -m tools.accuracy

traps: native
	$(BIN)/python -m tools.traps.check
	$(BIN)/python -m tools.traps.check --scripts

generated: native
	$(BIN)/python -m tools.generated

zoo: native
	$(BIN)/python -m tools.zoo.check

operators: $(READY)
	$(BIN)/python -m tools.operators.check
	$(BIN)/python -m tools.operators.opinfo.check

frameworks: native
	$(BIN)/python -m tools.frameworks

manual: $(READY)
	$(BIN)/python -m tools.manual

bench: native
	$(BIN)/python -m benchmarks

matrix: $(READY)
	$(BIN)/python -m tools.matrix

smoke: $(READY)
	$(BIN)/python -m tools.matrix smoke

# The reference answers were recorded with these versions. The package itself pins nothing.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.14.1 torchvision==0.29.1
	$(BIN)/pip install -q -e '.[dev]' 'setuptools>=74.1'
	$(BIN)/python -m compileall -q oomcheck
	touch $@
