PYTHON ?= python3
# Every target installs the versions in constraints.txt. For another torch: make test TORCH=torch==2.13.0
TORCH ?= $(shell grep '^torch==' constraints.txt)
VENV ?= .venv
BIN := $(VENV)/bin
# Most tests wait for their ranks, so two files run at a time.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
SLOW := $(BIN)/pytest -m slow -s
# Named after what was asked for, so that a change of TORCH installs again.
INSTALLED := $(VENV)/.installed-$(shell echo '$(TORCH)' | cksum | cut -d ' ' -f 1)

.PHONY: install lock demo test test-all check lint docs test-kills test-pairs test-ranks test-compile test-real test-learning test-package test-slurm \
	test-docker test-gpu test-large bench bench-checkpoints bench-data bench-restart bench-ranks bench-plans bench-post-training bench-control bench-hours gpu-report

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.installed*
	grep -Ev '^torch(vision)?==' constraints.txt > $(VENV)/constraints.txt
	$(BIN)/pip install --quiet --constraint $(VENV)/constraints.txt "$(TORCH)" --editable ".[dev]"
	touch $@

# Moves every version but torch's to its newest. The CUDA libraries are left out, since each torch chooses its own.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet "$(TORCH)" --editable ".[dev]"
	build/lock/bin/pip freeze --exclude-editable | grep -Ev '^(nvidia-|cuda-|triton=)' | sed 's/+cpu$$//' > constraints.txt

demo: install
	$(BIN)/shardtrain demo

# Every family, method and layout once.
test: lint
	$(PYTEST)

# The same, and the tests marked `full`.
test-all: lint
	$(PYTEST) -m 'not slow and not gpu'

# What a change most often breaks, in under three minutes.
check: lint
	$(PYTEST) tests/config/test_parsing.py tests/data tests/families/test_stock_inputs.py tests/released \
		tests/sharding/test_replicated.py tests/test_seams.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/make_flags.py > docs/flags.md

# The slow checks. docs/contributing.md says what each one needs.
test-kills: install
	$(SLOW) tests/training/checkpointing/test_random_faults.py

test-pairs: install
	$(PYTEST) -m slow tests/algorithms tests/methods tests/families tests/export tests/test_emulated_gpu.py tests/test_cuda_graphs.py tests/training \
		--ignore tests/training/checkpointing/test_random_faults.py --ignore tests/training/test_memory_options.py \
		--ignore tests/families/test_published.py

test-ranks: install
	$(SLOW) tests/distributed

test-compile: install
	$(SLOW) tests/training/test_memory_options.py tests/sharding/test_context_parallel.py tests/sharding/test_recompute.py

test-real: install
	$(SLOW) tests/slow/test_real_weights.py tests/slow/test_real_scores.py tests/families/test_published.py tests/utils/test_model_location.py

test-learning: install
	$(SLOW) tests/slow/test_learning*.py $(ARGS)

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
	$(SLOW) tests/slow/test_large_single_file.py

bench: install
	$(BIN)/python -m benchmarks.training $(ARGS)

bench-checkpoints: install
	$(BIN)/python -m benchmarks.checkpoints

bench-data: install
	$(BIN)/python benchmarks/data_scale.py $(ARGS)

bench-restart: install
	$(BIN)/python -m benchmarks.restart_memory $(ARGS)

bench-ranks: install
	$(BIN)/python -m benchmarks.many_ranks

bench-hours: install
	$(BIN)/python -m benchmarks.hours $(ARGS)

bench-post-training: install
	$(BIN)/python -m benchmarks.post_training $(ARGS)

bench-control: install
	$(BIN)/python -m benchmarks.control $(ARGS)

bench-plans: install
	$(BIN)/python -m benchmarks.plans
	$(BIN)/python -m benchmarks.plan_time

# It installs nothing, since a GPU node may have no network.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(ARGS)
