PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test soak lint bench

demo: .venv/.core
	$(BIN)/python examples/index_files.py $(ARGS)

test: .venv/.dev
	.ci/install-chromium
	$(BIN)/python -m pytest $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.simulation $(ARGS)
	$(BIN)/python -m tests.faults

lint: .venv/.dev .typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv-bench/.peers
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-bench/.peers: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@

.typing:
	mkdir -p .typing/top .typing/layers/perdure
	ln -s ../../runtime .typing/top/perdure
	ln -s ../../../actors ../../../storage .typing/layers/perdure/
