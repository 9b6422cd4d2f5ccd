# Every target sets up its own environment in .venv. To use an existing one: make test PYTHON=python
VENV ?= .venv
PYTHON ?= $(VENV)/bin/python
# The tested release. For another, or for a CPU-only wheel from PyTorch's index: make test TORCH="torch --index-url URL"
TORCH ?= torch==2.13.0
FLOORS = $(shell sed -nE '/^dependencies/,$$ s/.*"([a-z_]+)>=([0-9.]+)".*/\1==\2/p' pyproject.toml)
SOURCE = modeling_gpt2b conversion hub_card gpt2b_cli
GPU_TESTS = tests/gpu tests/training/test_less_memory.py tests/model/test_master_weights.py
GPU_TESTS += tests/kernels/test_self_checks.py tests/kernels/test_quantized_fallback.py tests/model/test_changes_during_generation.py
# With the dot-product instructions, and without them.
ARM_CPUS ?= neoverse-n1 cortex-a72
ARM_TESTS ?= tests/kernels/test_processors.py

ifeq ($(PYTHON),$(VENV)/bin/python)
BASE = $(VENV)/.base
DEV = $(VENV)/.dev
endif

.PHONY: demo test test-slow test-oldest test-newest test-arm test-transformers test-gpu gpu-report lint

demo: $(BASE)
	$(PYTHON) examples/demo.py

test: $(DEV)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 2 --dist loadfile $(ARGS)

test-slow: $(DEV)
	$(PYTHON) -m pytest -q -m slow

test-oldest:
	$(MAKE) test VENV=.venv-floors TORCH=$(filter torch==%,$(FLOORS)) PINS="$(FLOORS)"

test-newest:
	$(MAKE) test VENV=.venv-newest TORCH=torch

test-arm: .venv-arm/.ready
	for cpu in $(ARM_CPUS); do \
		OMP_NUM_THREADS=1 QEMU_CPU=$$cpu qemu-aarch64 -L .venv-arm -E PYTHONPATH=.venv-arm/packages:. \
			.venv-arm/usr/bin/python3 -m pytest -q -m "not slow" $(ARM_TESTS) || exit; \
	done

test-transformers: $(DEV)
	OMP_NUM_THREADS=1 $(PYTHON) tests/ecosystem/run_common_suite.py

test-gpu: $(DEV)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q --on-gpu -n auto --maxprocesses 14 $(GPU_TESTS) $(ARGS)

gpu-report: $(DEV)
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy $(SOURCE)

$(VENV)/.base: pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q $(TORCH)
	$(PYTHON) -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PYTHON) -m pip install -q -e ".[dev]" $(PINS)
	touch $@

.venv-arm/.ready: tests/kernels/set_up_arm.sh | $(BASE)
	$< .venv-arm $(PYTHON) $(TORCH)
	touch $@
