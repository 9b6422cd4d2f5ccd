"""Kernels prove themselves before their first use on a machine. A family that fails leaves its work to PyTorch.

    @SelfCheck
    def doubling(device, kernel, dtype):
        x = sample(device, dtype, 100)
        assert_near(kernel(x), 2 * exact(x), dtype)

    y = double(x) if doubling.passes(x.device, double, x.dtype) else 2 * x

A pass is recorded beside the compiled code. A failure is not, so that a mended installation needs no clean-up.
"""

import contextlib
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

_this_thread = threading.local()


class SelfCheck:
    """The check of one family of kernels: a function of a device and a variant, which raises if they are wrong."""

    def __init__(self, check: Callable[..., None]) -> None:
        self.check, self.name = check, check.__name__.strip("_").replace("_", " ")
        self.passed: set[Hashable] = set()
        self.failed: set[torch.device] = set()

    def passes(self, device: torch.device, *variant: Hashable) -> bool:
        if device in self.failed:
            return False
        key = (device, *variant)
        if key in self.passed or self in getattr(_this_thread, "checking", ()):
            return True
        errors: list[Exception] = []
        # A new thread has none of the caller's modes: autocast, no_grad, a default device, or a step being recorded.
        thread = threading.Thread(target=self._run, args=(key, getattr(_this_thread, "checking", ()), errors))
        thread.start()
        thread.join()
        if errors and isinstance(errors[0], torch.OutOfMemoryError | MemoryError):
            raise errors[0]
        if errors:
            self.step_aside(device, errors[0])
        return not errors

    def step_aside(self, device: torch.device, error: Exception) -> None:
        if device not in self.failed:
            self.failed.add(device)
            # A compiler's message is coloured, and repeats itself for each function on the way.
            lines = re.sub(r"\x1b\[[\d;]*m", "", f"{type(error).__name__}:\n{error}").splitlines()
            reason = " ".join(" ".join(dict.fromkeys(lines)).split())[:300]
            logging.get_logger("transformers.gpt2b").warning(
                f"GPT-2B's {self.name} failed its self-check on {device}, so plain PyTorch takes over ({reason})."
            )

    def _run(self, key: tuple[Any, ...], outer: tuple["SelfCheck", ...], errors: list[Exception]) -> None:
        _this_thread.checking = (*outer, self)
        try:
            record = _record(self.name, key)
            if record is None or not record.exists():
                self.check(*key)
        except Exception as error:
            errors.append(error)
            return
        self.passed.add(key)
        if record is not None:
            with contextlib.suppress(OSError):
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()


def _record(name: str, key: tuple[Any, ...]) -> Path | None:
    """The file that stands for a pass. Its name covers the code, the libraries and the processor."""
    try:
        if key[0].type == "cpu":
            from .cpu_runtime import cache_folder, toolchain
        elif key[0].type == "cuda":
            from .gpu_runtime import cache_folder, toolchain
        else:
            return None
        folder = cache_folder()
    except (ImportError, RuntimeError):  # No compiler, or no folder is writable.
        return None
    variant = [f"{part.__module__}.{part.__qualname__}" if callable(part) else part for part in key]
    facts = name, variant, _source_hash(), torch.__version__, toolchain(key[0])
    return folder / "gpt2b-self-checks" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@functools.cache
def _source_hash() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()


def sample(device: torch.device | str, dtype: torch.dtype, *shape: int, seed: int = 0) -> Tensor:
    """Normal values from a generator of their own, so that the caller's random state stays as it is."""
    generator = torch.Generator().manual_seed(hash((seed, *shape)))
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(device, dtype)


def exact(tensor: Tensor) -> Tensor:
    """A copy for a reference: in float64 on the CPU, which no kernel and no setting for speed touches."""
    return tensor.detach().cpu().to(torch.float64, copy=True).requires_grad_(tensor.requires_grad)


def assert_near(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Allow for the rounding of `dtype`."""
    actual, expected = exact(actual).detach(), exact(expected).detach()
    error = float((actual - expected).norm() / expected.norm())
    if not (actual.shape == expected.shape and error < (1e-4 if dtype.itemsize >= 4 else 3e-2)):
        raise ArithmeticError(f"it is off by {error:.2g} of the reference's norm")


def assert_same_function(
    kernel: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: list[Tensor], dtype: torch.dtype
) -> None:
    """Compare the results, and the gradients of those inputs that require one."""
    results = []
    for function, tensors in ((kernel, inputs), (reference, list(map(exact, inputs)))):
        output, leaves = function(*tensors), [tensor for tensor in tensors if tensor.requires_grad]
        weights = sample(output.device, torch.bfloat16, *output.shape, seed=-2).to(output.dtype)
        results.append((output, *(torch.autograd.grad(output, leaves, weights) if leaves else ())))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, dtype)
