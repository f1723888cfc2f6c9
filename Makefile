PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
TORCH ?= 2.13.0
# Every lower bound in pyproject.toml, as an exact version.
FLOORS := $(shell sed -nE 's/.*"([a-z0-9-]+)>=([0-9.]+)".*/\1==\2/p' pyproject.toml)
# Neighbouring tests stay together, since they share fixtures, until a process runs out of work.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: demo test floors .floors docs reproduce

# The exact empirical and robust minimizers, then a nonlinear plant. The reports go to demo/.
demo: $(VENV)/.base
	$(BIN)/dro-transformer compare --brief --out demo/exact --overwrite
	$(BIN)/dro-transformer compare --task wiener --out demo/plant --overwrite

test: $(VENV)/.full docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST)

# Run the tests on the oldest versions that pyproject.toml allows. They need Python 3.11 or 3.12.
floors:
	$(MAKE) VENV=.venv-floors TORCH=$(patsubst torch==%,%,$(filter torch==%,$(FLOORS))) \
		PINS="$(FLOORS)" .floors

# Old libraries use what their newer dependencies deprecate.
.floors: $(VENV)/.full
	$(PYTEST) -W ignore::DeprecationWarning

docs: $(VENV)/.full
	$(BIN)/mkdocs build --strict

# Run every experiment that has no result in results/ yet.
# They get one thread, as in the manual, unless they ask for more.
reproduce: $(VENV)/.full
	OMP_NUM_THREADS=1 $(BIN)/python -m experiments

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# On Linux the usual torch brings gigabytes of CUDA, so it is the last resort.
$(VENV)/.full: pyproject.toml | $(BIN)/python
	$(INSTALL) --no-deps torch==$(TORCH)+cpu 2>/dev/null \
		|| $(INSTALL) --no-deps torch==$(TORCH) --index-url https://download.pytorch.org/whl/cpu \
		|| echo "No CPU build of torch was found."
	$(INSTALL) torch==$(TORCH) $(PINS) --editable ".[torch,cluster,dev]"
	touch $@ $(VENV)/.base
