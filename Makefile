# Each target installs what it needs into $(VENV), again whenever pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bench docs notebooks run-notebooks

demo: $(VENV)/has-examples
	$(BIN)/python examples/digits.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build

notebooks: $(VENV)/has-lab
	$(BIN)/jupyter lab notebooks/1_tour.ipynb --notebook-dir . $(ARGS)

run-notebooks: $(VENV)/has-notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxq needs Python 3.11 or newer: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

# One stamp per extra of pyproject.toml.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
