import logging
import os
from unittest.mock import Mock

import pytest
import torch
from hypothesis import settings

from gpt2b_cli.unusable_gpu import describe_unusable_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    # Must be set before Triton is imported. Its kernels then run on the CPU, slowly.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="fail where there is no usable CUDA GPU, and do not skip")


def pytest_configure(config):
    if config.getoption("--on-gpu") and not config.getoption("--collect-only") and not torch.cuda.is_available():
        raise pytest.UsageError(describe_unusable_gpu() or "PyTorch finds no CUDA GPU. Without one, run `make test`.")


@pytest.fixture(autouse=True)
def no_kernel_steps_aside(monkeypatch):
    """A wrong kernel would otherwise leave its tests to PyTorch, and they would pass."""
    from modeling_gpt2b.self_check import SelfCheck

    def fail(check, device, error):
        raise AssertionError(f"The {check.name} failed its self-check on {device}.") from error

    monkeypatch.setattr(SelfCheck, "step_aside", fail)


@pytest.fixture
def messages():
    """The lines that GPT-2B logs."""
    handler, logger, lines = logging.Handler(), logging.getLogger("transformers.gpt2b"), []
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture
def captures(monkeypatch):
    """One entry for each CUDA graph that is captured. Without a GPU, a replay calls the step again."""
    from modeling_gpt2b import gpu_decoding

    graphs, capture = [], gpu_decoding._capture

    def count(step, device):
        graphs.append(device)
        return capture(step, device) if torch.cuda.is_available() else step

    monkeypatch.setattr(gpu_decoding, "_capture", count)
    monkeypatch.setattr(gpu_decoding.cuda_graph, "passes", lambda *_: True)  # which would capture one more
    if not torch.cuda.is_available():
        monkeypatch.setattr(gpu_decoding, "has_triton", lambda device: True)
        monkeypatch.setattr(torch.cuda, "Event", Mock)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    return graphs


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
