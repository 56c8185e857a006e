PYTHON ?= python3
# For a particular build: make test TORCH=torch==2.13.0
TORCH ?= torch>=2.11
BIN := .venv/bin
SLOW := $(BIN)/pytest -m slow -s

.PHONY: install demo test lint docs test-kills test-compile test-real test-package test-slurm test-docker test-gpu \
	test-large bench bench-checkpoints bench-data bench-plans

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

docs: install
	$(BIN)/python docs/make_flags.py > docs/flags.md

# The slow checks. docs/contributing.md says what each one needs.
test-kills: install
	$(SLOW) tests/checkpoint

test-compile: install
	$(SLOW) tests/training

test-real: install
	$(SLOW) tests/slow/test_real_weights.py tests/runtime/test_hub_cache.py

test-package: install
	$(SLOW) tests/slow/test_package.py

test-slurm: install
	$(SLOW) tests/slurm

test-docker: install
	$(SLOW) tests/docker

test-gpu: install
	$(BIN)/pytest -m gpu

test-large: install
	$(BIN)/python -m benchmarks.large $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.training $(ARGS)

bench-checkpoints: install
	$(BIN)/python -m benchmarks.checkpoints

bench-data: install
	$(BIN)/python benchmarks/data_scale.py

bench-plans: install
	$(BIN)/python -m benchmarks.plans
