# The version in .python-version has a build of every extra. The core also runs on later ones.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
# Tests mostly wait for servers, so several run at once.
JOBS ?= 3
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint pins.txt

.PHONY: demo test lint bench soak pins

demo: $(VENV)/has-product
	$(BIN)/stream-nb demo $(ARGS)

test: lint
	$(BIN)/python -m compileall -q stream_nb
	$(BIN)/python -m stream_nb.worker.warm
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal $(ARGS)

lint: $(VENV)/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/has-test
	$(BIN)/python -m tests.faults.soak $(ARGS)

# Needs uv. One file serves every supported Python, and names no package index.
pins:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.14 \
		--no-header --no-annotate --quiet --output-file pins.txt $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and \
		"stream-nb needs Python 3.14 or later: name one, as in make PYTHON=python3.14")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/has-product: pyproject.toml pins.txt | $(BIN)/python
	@echo "Installing stream-nb into $(VENV)"
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/has-%: pyproject.toml pins.txt | $(BIN)/python
	@echo "Installing stream-nb and its '$*' extra into $(VENV)"
	@$(INSTALL) --editable '.[$*]'
	@touch $@
