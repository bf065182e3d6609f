PYTHON ?= python3
# Installed first and pinned, so that pip does not choose a build of its own.
TORCH ?= torch==2.13.0
BIN := .venv/bin

export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: setup demo test lint
setup: .venv/installed

demo: setup
	$(BIN)/kvcompress demo

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml $(wildcard native/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
