"""Large CPU tensors on huge pages, where Linux offers them. Touching new memory costs several times less that way."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_advise = ctypes.CDLL(None).madvise if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") else None


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Advise the system about a tensor that is about to be written whole. It is free to ignore this."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and _advise is not None and tensor.is_cpu and tensor.is_contiguous():
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        _advise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.data_ptr() + tensor.nbytes - start), mmap.MADV_HUGEPAGE)
    return tensor


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty` on the CPU."""
    return prefer_huge_pages(torch.empty(shape, dtype=dtype, device="cpu"))
