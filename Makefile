PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-ray soak lint bench bench-ray

demo: .venv/.core
	$(BIN)/python examples/index_files.py $(ARGS)

test: .venv/.dev
	.ci/install-chromium
	$(BIN)/python -m compileall -q storage actors runtime tests
	$(BIN)/python -m pytest --numprocesses 4 $(ARGS)

test-ray: .venv/.ray
	.ci/install-iproute2
	tests/ray/isolated $(BIN)/python -m pytest tests/ray $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.simulation $(ARGS)
	$(BIN)/python -m tests.simulation --sweep
	$(BIN)/python -m tests.faults

lint: .venv/.dev .typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv-bench/.peers
	.venv-bench/bin/python -m benchmarks $(ARGS)

bench-ray: .venv/.ray
	tests/ray/isolated $(BIN)/python -m benchmarks.on_ray $(ARGS)

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/.ray: .venv/.dev
	$(BIN)/pip install --quiet --editable '.[ray]'
	touch $@

.venv-bench/.peers: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@

.typing:
	mkdir -p .typing/top .typing/layers/perdure
	ln -s ../../runtime .typing/top/perdure
	ln -s ../../../actors ../../../storage .typing/layers/perdure/
