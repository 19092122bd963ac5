PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test lint tools test-interop conformance bench bench-docs

run: $(INSTALLED)
	$(BIN)/eragate demo

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto -m "not interop"

test-interop: $(INSTALLED) tools
	$(BIN)/pytest -q -n auto -m interop

conformance: $(INSTALLED) tools
	$(BIN)/python -m tests.conformance

# make bench ARGS="calls large" runs some scenarios; ARGS=--help lists them.
bench: $(INSTALLED)
	PYTHON=$(PYTHON) bench/install.sh
	$(BIN)/python -m bench $(ARGS)

bench-docs:
	$(MAKE) bench ARGS=--docs

tools:
	PYTHON=$(PYTHON) tests/tools/install.sh node mcp1 valkey helm

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@
