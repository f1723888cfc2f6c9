PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test docs reproduce

# Compare robust and empirical training, and write the report to demo/.
demo: $(VENV)/.base
	$(BIN)/dro-transformer compare --out demo --overwrite

test: $(VENV)/.full docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

docs: $(VENV)/.full
	$(BIN)/mkdocs build --strict

# Run every experiment that has no result in results/ yet.
# Baselines and torch get one thread, as in the manual. The search has threads of its own.
reproduce: $(VENV)/.full
	OMP_NUM_THREADS=1 $(BIN)/python -m experiments

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.full: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[torch,cluster,dev]"
	touch $@ $(VENV)/.base
