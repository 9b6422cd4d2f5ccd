"""What the Triton kernels share. Without Triton, importing any of them raises ImportError and PyTorch's route runs."""

import functools
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

try:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError as error:
    raise ImportError("The GPU kernels need Triton, which PyTorch's CUDA builds bring along.") from error

__all__ = ["cache_folder", "on", "overlaps", "tl", "toolchain", "triton", "wait_for_inputs"]


def on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device. Tests run its interpreter on the CPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def cache_folder() -> Path:
    """Where Triton keeps the compiled kernels."""
    return Path(triton.knobs.cache.dir)


def toolchain(device: torch.device) -> tuple[object, ...]:
    return triton.__version__, torch.cuda.get_device_name(device)


@functools.cache
def overlaps(device: torch.device) -> bool:
    """Whether a kernel may start before the one ahead of it has ended (Hopper's programmatic dependent launch)."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Up to this call, a kernel writes nothing and reads only what no nearby kernel writes, such as weights."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
