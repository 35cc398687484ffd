# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
RUN := PATH="$(BIN):$$PATH" scripts/with-java

.PHONY: demo test test-quick lint install

demo: install
	$(RUN) sparkml demo
	@echo "(First run: source .venv/bin/activate)"

test: install
	$(RUN) pytest

test-quick: install
	$(RUN) pytest -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

# pip compiles bytecode as it installs. Without that, TensorFlow takes three times as long to import.
.venv/installed: pyproject.toml constraints/current.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sparkml needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints/current.txt --editable ".[dev]"
	touch $@
