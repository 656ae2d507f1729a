PYTHON ?= python3
VENV ?= .venv
# On a GPU host: make up EXTRAS=cuda13
EXTRAS ?=
BIN := $(VENV)/bin
comma := ,

# The services start much faster from .pyc files.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo up test lint format stubs install

demo: install
	$(BIN)/python examples/demo.py

up: install
	$(BIN)/triptych up $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	$(BIN)/python scripts/generate_stubs.py --check

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/buf format --write

stubs: install
	$(BIN)/python scripts/generate_stubs.py

install: $(VENV)/.installed$(EXTRAS)

$(VENV)/.installed$(EXTRAS): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e ".[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@
