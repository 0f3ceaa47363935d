PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
OLDEST := .venv-oldest
NEWEST := .venv-newest
# JAX 0.11 and later need Python 3.12. pyenv's shim finds it only if it is told the version.
NEWEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
PYTEST := -m pytest -q -n 2 --dist worksteal
# Compiling takes most of JAX's time. The second flag halves it, but TensorFlow does not know it.
QUICK_JAX := XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"

.PHONY: test test-all test-oldest test-newest test-install fuzz lint demo bench

test-all: PYTEST += --all
test test-all: lint
	$(BIN)/python $(PYTEST) --backend none
	$(BIN)/python $(PYTEST) --backend tensorflow
	$(QUICK_JAX) $(BIN)/python $(PYTEST) --backend jax
	$(BIN)/python $(PYTEST) --backend torch

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python $(PYTEST) --all \
		$(foreach name,function checkpoint input_gradients,$(wildcard tests/*/test_$(name).py))

# The upgrade is repeated on every run, since what is newest changes without any edit here.
test-newest:
	test -x $(NEWEST)/bin/python || $(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --upgrade --editable ".[jax]" \
		jax equinox flax keras optax scipy pytest pytest-xdist
	$(NEWEST)/bin/python $(PYTEST) --backend jax

# Each framework alone in a new environment, with lowtide from a wheel and then from the last commit.
# Older pips refuse a git+file URL. PyTorch has the version that `dev` pins.
test-install:
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; pip="$$work/env/bin/pip --quiet"; \
	for extra in torch tensorflow jax; do \
		$(PYTHON) -m venv --clear $$work/env; \
		$$pip install --upgrade pip; \
		$$pip wheel --no-deps --wheel-dir $$work .; \
		test $$extra != torch || $$pip install torch==2.13.0; \
		for source in file://$$(echo $$work/*.whl) git+file://$(CURDIR)@$$(git rev-parse --abbrev-ref HEAD); do \
			$$pip install "lowtide[$$extra] @ $$source"; \
			env -u KERAS_BACKEND -u PYTHONPATH $$work/env/bin/lowtide demo; \
			$$pip uninstall --yes lowtide; \
		done; \
	done

# Fresh seeds on every run. The threshold lets freed arrays leave the process's memory.
fuzz: $(READY)
	$(BIN)/python tests/support/random_models.py --count 200
	$(QUICK_JAX) MALLOC_MMAP_THRESHOLD_=65536 \
		$(BIN)/python tests/support/random_models.py --count 50 --backend jax
	$(BIN)/python tests/support/random_models.py --count 50 --force-slices
	$(QUICK_JAX) $(BIN)/python tests/support/random_models.py --count 50 --backend jax --force-slices
	MALLOC_MMAP_THRESHOLD_=65536 \
		$(BIN)/python tests/support/random_models.py --count 50 --backend torch
	$(BIN)/python tests/support/random_models.py --count 50 --backend torch --force-slices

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
