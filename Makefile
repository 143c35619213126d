# Needs only Python 3.11 or later, and make. Everything is installed into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST = $(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist worksteal
TEST_PROCESSES := 3
# The checkout is installed in place, so without this each process would compile its source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo console cluster-demo test test-slow test-paths test-all kernels lint bench bench-kernels loadtest torture clean

demo: .venv/runtime
	$(BIN)/tailrace demo

console: .venv/runtime
	$(INSTALL) --editable ".[http]"
	$(BIN)/python -m loadtest.console_demo $(ARGS)

cluster-demo: .venv/dev
	$(BIN)/python -m loadtest.cluster_demo

test:
	$(MAKE) --no-print-directory --jobs 2 lint .venv/collected
	$(PYTEST) -m "not slow" $(ARGS)

# These spend much of their time waiting for leases and time-outs.
test-slow: TEST_PROCESSES := 4
test-slow: kernels
	$(PYTEST) -m slow $(ARGS)

# `make test` runs these over the workers' Unix sockets.
CLIENT_TESTS := $(addprefix tests/tailrace/test_,$(addsuffix .py,aio batches client_model commits consumer failures \
	group_edges groups life pipelines producer transactions)) tests/broker/test_security.py tests/broker/test_faults.py \
	tests/queues/test_jobs.py

test-paths: kernels
	$(PYTEST) -m "not slow" --path router $(CLIENT_TESTS) $(ARGS)
	$(PYTEST) -m "not slow" --path port $(CLIENT_TESTS) tests/cluster/test_nodes.py $(ARGS)

test-all: test test-slow test-paths

# Compile the kernels once, for all the tests.
kernels: .venv/dev
	$(BIN)/python -c 'import tailrace.workers.worker, tailrace._protocol.records.objects, tailrace._protocol.records.gather'

# Compile what the tests import once, or each of their processes would.
.venv/collected: .venv/dev | kernels
	$(BIN)/pytest --collect-only -qq --no-header >$@.log || { cat $@.log; false; }
	mv $@.log $@

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m loadtest.bench $(ARGS)

bench-kernels: .venv/dev
	$(BIN)/pytest tests/tailrace/test_kernel_speed.py --benchmark-enable --benchmark-columns=median,iqr

loadtest: .venv/dev
	$(BIN)/python -m loadtest.scenarios $(ARGS)

torture: .venv/dev
	$(BIN)/python -m loadtest.torture $(ARGS)

clean:
	rm -rf .venv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

# The tests import a small part of these packages, and compiling the rest would take a minute.
.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile --editable ".[dev]"
	touch $@ .venv/runtime
