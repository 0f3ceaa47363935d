PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
OLDEST := .venv-oldest
PYTEST := -m pytest -q -n 2 --dist worksteal

.PHONY: test test-all test-oldest lint demo bench

test-all: PYTEST += --all
test test-all: lint
	$(BIN)/python $(PYTEST)
	$(BIN)/python $(PYTEST) --backend jax

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python $(PYTEST) --all \
		$(patsubst %,tests/test_%.py,function checkpoint input_gradients)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	$(BIN)/lowtide demo

bench: $(READY)
	$(BIN)/python benchmarks/curves.py

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# TensorFlow 2.15 has wheels for no Python later than 3.11, and needs NumPy 1.
$(OLDEST)/.installed: pyproject.toml
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --editable ".[files]" \
		"tensorflow==2.15.*" "pyarrow<21" pandas pytest pytest-xdist
	touch $@
