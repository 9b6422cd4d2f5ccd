"""Quantized decoding where none of our kernels runs. Each layer keeps a second copy that PyTorch multiplies quickly.

That is PyTorch's weight-only int4 matmul, whose groups of 32 are ours. Wider codes take two int4 halves side by side.
Where PyTorch has only a scalar loop for it, as on Windows, the copy is dense.
"""

import functools
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel_checks import weight_only_matmul
from .kernel_inputs import Projection
from .quantization_formats import BITS, GROUP, PANEL, dequantize_weight, quantize_weight

try:
    import psutil
except ImportError:  # remote code can do without
    psutil = None

MAX_ROWS = 32  # with more, it pays to dequantize for a dense matmul
_REPACKED_ROWS = 1024  # at a time, which bounds the temporaries


def repack(projection: Projection, in_features: int, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    """A function that multiplies [..., in_features] by the weight. None if there is no room for the copy."""
    device, outputs = projection.weight.device, projection.out_features or 0
    if _has_int4_matmul(device) and weight_only_matmul.passes(device, as_int4, projection.format):
        return as_int4(projection, in_features) if _has_room(device, 2 * projection.weight.nbytes) else None
    if not _has_room(device, outputs * in_features * dtype.itemsize):
        return None
    return functools.partial(F.linear, weight=dequantize_weight(projection, in_features, dtype))


def _has_int4_matmul(device: torch.device) -> bool:
    if device.type == "cpu":
        return sys.platform != "win32" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "mps" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0))


def _has_room(device: torch.device, size: int) -> bool:
    """Whether a quarter of the memory would stay free. The user may have quantized to make the model fit."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
    elif psutil is not None:
        free, total = (memory := psutil.virtual_memory()).available, memory.total
    else:
        return False
    return free - size > total / 4


def as_int4(projection: Projection, in_features: int) -> Callable[[Tensor], Tensor]:
    weight, _, scales, format, outputs = projection
    assert scales is not None and outputs is not None
    step = _REPACKED_ROWS if format == "fp8" else _REPACKED_ROWS // PANEL
    chunks = [_repack_rows(*chunk, format) for chunk in zip(weight.split(step), scales.split(step), strict=True)]
    packed, scales_and_zeros = torch.cat([chunk[0] for chunk in chunks]), torch.cat([chunk[1] for chunk in chunks], 1)
    matmul = torch._weight_int4pack_mm_for_cpu if weight.is_cpu else torch._weight_int4pack_mm
    extra_outputs, extra_inputs = _padding(outputs, in_features, weight.is_cpu)

    def multiply(x: Tensor) -> Tensor:
        rows = x.reshape(-1, in_features).bfloat16()
        rows = F.pad(rows, (0, extra_inputs)) if extra_inputs else rows
        rows = rows.contiguous() if format == "int4" else torch.cat((rows, rows), dim=1)
        result = matmul(rows, packed, GROUP, scales_and_zeros)
        return (result[:, :outputs].contiguous() if extra_outputs else result).to(x.dtype).view(*x.shape[:-1], outputs)

    return multiply


def _padding(outputs: int, inputs: int, on_cpu: bool) -> tuple[int, int]:
    """What fills up PyTorch's tiles."""
    return -outputs % 64, -inputs % (GROUP if on_cpu else 128)


def _repack_rows(weight: Tensor, scales: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """PyTorch's packed codes, and [groups, outputs, 2] of scales and zeros: a weight is (code - 8) · scale + zero."""
    if format == "fp8":  # 8 bits in groups of 32 add little to its own rounding
        dense = dequantize_weight(Projection(weight, None, scales, format), weight.shape[1], torch.float32)
        (weight, scales), format = quantize_weight(dense, "int8"), "int8"
    unscaled = Projection(weight, None, torch.ones_like(scales), format)
    signed = dequantize_weight(unscaled, weight.shape[1] * GROUP, torch.int32)
    rows, columns = _padding(len(signed), signed.shape[1], signed.is_cpu)
    signed = F.pad(signed, (0, columns, 0, rows))
    steps = F.pad(scales.movedim(1, 0).flatten(1).bfloat16(), (0, rows, 0, columns // GROUP))
    if format == "int4":
        codes, zeros = signed + 8, torch.zeros_like(steps)
    else:  # As 8 bits, code - 128 = 16 (high - 8) + (low - 8) + 8. Powers of two scale without rounding.
        spare = 2 ** (8 - BITS[format])
        codes, steps = signed * spare + 128, steps / spare
        codes = torch.cat((codes >> 4, codes & 15), dim=1)
        steps, zeros = torch.cat((16 * steps, steps)), torch.cat((torch.zeros_like(steps), 8 * steps))
    if codes.is_cpu:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.contiguous(), 8)
    else:
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), 8)
    return packed, torch.stack((steps, zeros), dim=-1)
