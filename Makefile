# Every target sets up its own environment in .venv. To use an existing one: make test PYTHON=python
PYTHON ?= .venv/bin/python
# The tested release. For another, or for a CPU-only wheel from PyTorch's index: make test TORCH="torch --index-url URL"
TORCH ?= torch==2.13.0
OLDEST = transformers==5.17.0 huggingface_hub==1.33.0 accelerate==1.15.0
SOURCE = modeling_gpt2b conversion hub_card gpt2b_cli
GPU_TESTS = tests/gpu tests/training/test_less_memory.py tests/kernels/test_self_checks.py tests/model/test_master_weights.py

ifeq ($(PYTHON),.venv/bin/python)
BASE = .venv/.base
DEV = .venv/.dev
endif

.PHONY: demo test test-slow test-oldest test-transformers test-gpu gpu-report lint

demo: $(BASE)
	$(PYTHON) examples/demo.py

test: $(DEV)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 2 --dist loadfile

test-slow: $(DEV)
	$(PYTHON) -m pytest -q -m slow

test-oldest: $(DEV)
	$(PYTHON) -m pip install -q --upgrade --no-deps --target .venv-oldest $(OLDEST) httpx httpcore
	PYTHONPATH=$(CURDIR)/.venv-oldest PYTEST_ADDOPTS="-p no:huggingface_hub" $(MAKE) test

test-transformers: $(DEV)
	OMP_NUM_THREADS=1 $(PYTHON) tests/ecosystem/run_common_suite.py

test-gpu: $(DEV)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q --on-gpu -n auto --maxprocesses 14 $(GPU_TESTS) $(ARGS)

gpu-report: $(BASE)
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy $(SOURCE)

.venv/.base: pyproject.toml
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install -q $(TORCH)
	$(PYTHON) -m pip install -q -e .
	touch $@

.venv/.dev: .venv/.base
	$(PYTHON) -m pip install -q -e ".[dev]"
	touch $@
