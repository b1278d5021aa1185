PYTHON ?= python3
BIN := .venv/bin

OLDEST := 3.11
NEWEST := 3.14
BUILT = $$(echo dist/perdure-*.whl)
SHORT_SUITE := tests/end_to_end/core tests/end_to_end/functions \
	tests/runtime/worker tests/runtime/cli tests/end_to_end/durable/test_schedules.py \
	tests/end_to_end/durable/test_cron.py tests/runtime/ui/test_access.py tests/runtime/ui/test_pages.py \
	tests/integrations/django/test_tasks.py tests/integrations/django/test_connections.py \
	tests/end_to_end/test_telemetry.py --ignore tests/end_to_end/core/test_limits.py --ignore tests/end_to_end/core/test_graphs.py \
	--ignore tests/end_to_end/core/test_random_graphs.py --ignore tests/runtime/worker/test_failures.py

# The slower suites, each with a target `test-<name>`. `make test` runs whatever none of them does.
SUITES := workers hosts faults simulation browser benchmarks integrations
workers_TESTS := tests/runtime/worker
hosts_TESTS := tests/runtime/host
faults_TESTS := tests/faults
simulation_TESTS := tests/simulation
browser_TESTS := tests/runtime/ui/test_browser.py
benchmarks_TESTS := tests/test_benchmarks.py
integrations_TESTS := tests/integrations
PYTEST := $(BIN)/python -m pytest --numprocesses 4

.PHONY: demo demo-conda wheel test test-all $(SUITES:%=test-%) test-newest test-lowest test-ray \
	test-postgres bytecode chromium postgres soak lint docs bench bench-ray

# With PYTHON= or WHEEL=, the demo gets an environment of its own: .venv may be another Python's.
ifeq ($(PYTHON)$(WHEEL),python3)
demo: .venv/.core
	$(BIN)/python examples/index_files.py $(ARGS)
else
demo:
	$(PYTHON) -m venv --clear .venv-demo
	.venv-demo/bin/pip install --quiet $(or $(WHEEL),--editable .)
	.venv-demo/bin/python examples/index_files.py $(ARGS)
endif

demo-conda: wheel .conda/$(OLDEST)/bin/python .conda/$(NEWEST)/bin/python
	$(MAKE) demo PYTHON=.conda/$(OLDEST)/bin/python WHEEL=$(BUILT)
	$(MAKE) demo PYTHON=.conda/$(NEWEST)/bin/python WHEEL=$(BUILT)

# It is built by way of a source archive, so no file left over from an earlier build gets in.
wheel: .venv-build/.build
	rm -f dist/perdure-*
	.venv-build/bin/python -m build --quiet

test: bytecode
	$(PYTEST) $(foreach suite,$(SUITES),$($(suite)_TESTS:%=--ignore=%)) --ignore=tests/postgres $(ARGS)

$(SUITES:%=test-%): test-%: bytecode
	$(PYTEST) $($*_TESTS) $(ARGS)

test-browser: chromium

test-all: test $(SUITES:%=test-%)

# Tests start hundreds of interpreters, which should not each compile the source.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q storage actors runtime tests

chromium:
	.ci/install-chromium

postgres:
	.ci/install-postgres

test-newest: wheel .conda/$(NEWEST)/bin/python
	.ci/install-wheel .conda/$(NEWEST)/bin/python .venv-newest $(BUILT)
	.venv-newest/bin/python -m pytest --numprocesses 4 $(SHORT_SUITE) $(ARGS)

# With no PYTHONTZPATH, time zones come from tzdata, as on a machine that has none of its own.
test-lowest: wheel .conda/$(OLDEST)/bin/python
	.conda/$(OLDEST)/bin/python .ci/lowest-bounds django otel ui > dist/lowest.txt
	.ci/install-wheel .conda/$(OLDEST)/bin/python .venv-lowest $(BUILT) --constraint dist/lowest.txt
	PYTHONTZPATH= .venv-lowest/bin/python -m pytest --numprocesses 4 $(SHORT_SUITE) $(ARGS)

test-postgres: bytecode postgres
	.ci/install-iproute2
	$(PYTEST) tests/postgres $(ARGS)
	$(PYTEST) --on-postgres tests/end_to_end tests/runtime/cli tests/runtime/ui \
		--ignore=$(browser_TESTS) $(ARGS)

test-ray: .venv/.ray
	.ci/install-iproute2
	tests/ray/isolated $(BIN)/python -m pytest tests/ray $(ARGS)

soak: .venv/.dev postgres
	$(BIN)/python -m tests.simulation $(ARGS)
	$(BIN)/python -m tests.simulation --functions $(ARGS)
	$(BIN)/python -m tests.simulation --sweep
	$(BIN)/python -m tests.faults
	.ci/install-iproute2
	$(BIN)/python -m tests.postgres.faults

lint: .venv/.dev .typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/lint-imports $(BIN)
	$(BIN)/mypy

# Temporal is installed only if ARGS names it among the engines.
# It also rewrites the parts of docs/api.md that come from docstrings.
docs: .venv-docs/.tools
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build --config-file docsite/mkdocs.yml

bench: .venv-bench/.peers postgres $(if $(filter temporal,$(ARGS)),.venv-bench/.temporal)
	BENCH_TEMPORAL="$(CURDIR)/.conda/temporal/bin/temporal" .venv-bench/bin/python -m benchmarks $(ARGS)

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

.venv-build/.build:
	$(PYTHON) -m venv .venv-build
	.venv-build/bin/pip install --quiet build
	touch $@

.venv-docs/.tools: pyproject.toml docsite/requirements.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet --editable '.[pydantic-ai]' --requirement docsite/requirements.txt
	touch $@

.conda/%/bin/python:
	@command -v micromamba >/dev/null || \
		{ echo "Put micromamba on PATH; it installs conda-forge's Python $*" >&2; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/.conda/$*" \
		--override-channels --channel conda-forge python=$*

.venv-bench/.peers: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	touch $@

.venv-bench/.temporal: .venv-bench/.peers
	@command -v micromamba >/dev/null || \
		{ echo "Put micromamba on PATH; it installs conda-forge's temporalio-cli" >&2; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/.conda/temporal" \
		--override-channels --channel conda-forge temporalio-cli=1.7.0
	.venv-bench/bin/pip install --quiet temporalio==1.35.0
	touch $@

.typing:
	mkdir -p .typing/top .typing/layers/perdure
	ln -s ../../runtime .typing/top/perdure
	ln -s ../../../actors ../../../storage .typing/layers/perdure/
