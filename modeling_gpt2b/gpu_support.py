"""Whether this machine can run Triton, and the functions compiled with it."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

# Until all of the tuned code has passed its tests on a GPU, CUDA takes the standard path unless asked.
TUNED = os.environ.get("GPT2B_TUNED_GPU") == "1"


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton can run here. It builds its launchers with the system's C compiler."""
    if device.type != "cuda":
        return False
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    supported = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(TUNED and supported and compiler and importlib.util.find_spec("triton"))


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)
