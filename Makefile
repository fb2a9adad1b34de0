PYTHON ?= python3
BIN := .venv/bin
DATA ?= femnist
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist loadgroup --no-loadscope-reorder

.PHONY: run test test-slow test-all lint docs benchmark gpu-check

run: .venv/installed
	$(BIN)/python simulations/emnist.py $(ARGS)

test: .venv/installed-dev
	$(PYTEST) --numprocesses 2 -m "not slow" $(ARGS)

# Many of these wait for other processes, so three run at once.
test-slow: .venv/installed-dev
	$(PYTEST) --numprocesses 3 -m slow $(ARGS)

test-all: .venv/installed-dev
	$(PYTEST) --numprocesses 3 $(ARGS)

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

benchmark: .venv/installed-peers
	$(BIN)/python -m benchmarks.compare --data $(DATA) --suite paper stock wide untuned rules cifar
	$(BIN)/python -m benchmarks.compare --data $(DATA) --suite field --users 20
	$(BIN)/python -m benchmarks.compare --suite workloads sequences $(ARGS)
	$(BIN)/python -m benchmarks.aggregators
	$(BIN)/python -m benchmarks.methods --data $(DATA)
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.scale population
	$(BIN)/python -m benchmarks.scale parquet --data $(DATA)
	$(BIN)/python -m benchmarks.overheads --data $(DATA)
	$(BIN)/python -m benchmarks.wasserstein

gpu-check: .venv/installed-peers
	$(BIN)/python -m benchmarks.gpu_check --data $(DATA) $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "fedrobust needs Python 3.11 to 3.14: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv. PyTorch is large, so the first time takes a few minutes."

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev .venv/installed-peers: .venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@ .venv/installed
