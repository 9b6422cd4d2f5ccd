"""Whether this machine can run Triton, and the functions compiled with it."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from .kernel_checks import compiled_code


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton can run here. It builds its launchers with the system's C compiler."""
    if device.type != "cuda":
        return False
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(_is_ampere_or_later(device) and compiler and importlib.util.find_spec("triton"))


def can_compile(device: torch.device) -> bool:
    return has_triton(device) and compiled_code.passes(device)


def has_flash_kernel(x: torch.Tensor, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether PyTorch's own flash attention takes such heads, forward and backward, on the device of `x`."""
    fits = x.is_cuda and dtype in (torch.float16, torch.bfloat16) and head_dim % 8 == 0 and head_dim <= 192
    return fits and _is_ampere_or_later(x.device)


def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)
