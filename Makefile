PYTHON ?= python3
# For a particular build: make test TORCH=torch==2.13.0
TORCH ?= torch>=2.11
BIN := .venv/bin

.PHONY: install demo test lint test-kills test-large test-real test-slurm test-docker test-gpu test-package

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/shardtrain demo

test: lint
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The slow checks. docs/contributing.md says what each one needs.
test-slurm: install
	$(BIN)/pytest -m slow tests/slurm
