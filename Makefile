# Needs only Python 3.11 or later, and make. Everything is installed into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The checkout is installed in place, so without this each process would compile its source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo cluster-demo test lint bench bench-kernels loadtest torture clean

demo: .venv/runtime
	$(BIN)/tailrace demo

cluster-demo: .venv/dev
	$(BIN)/python -m loadtest.cluster_demo

test: lint
	# Compile the kernels once, for all that follow.
	$(BIN)/python -c 'import workers.worker, tailrace._records.columns'
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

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

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/runtime
