"""A norm, linear layers, an activation and a residual on the CPU, by the product that suits the rows and the weights.

Kernels read memory unchecked, so every shape is checked here. Whatever does not fit is declined with None, and the
plain modules, which are the reference, then compute it or raise their own error.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu_pointwise import ACTIVATIONS, finish_rows, normalize_rows
from .cpu_products import MAX_DENSE_ROWS, dense_product, integer_product, quantize_rows
from .cpu_tiles import GROUP_WORDS, INTEGER_PRODUCTS, PAIRED_BFLOAT16, Tile
from .cpu_vectors import ARM, FEATURES, LANES, REGISTERS
from .kernel_inputs import Norm, Projection
from .quantization_formats import BITS, GROUP, PANEL

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Null pointers, for the arguments that a call does without.
NOTHING = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in (*FLOAT_DTYPES, torch.int64)}
_MATRIX_UNIT = "amx-bf16" in FEATURES
_LIBRARY_BFLOAT16 = PAIRED_BFLOAT16 or "bf16" in FEATURES
_ONEDNN = not ARM and torch.backends.mkldnn.is_available()
# Weights that the library cannot multiply quickly are widened for it, this many at a time.
_WIDENED_WEIGHTS = 2**21


def project(
    x: Tensor,
    projections: Sequence[Projection],
    norm: Norm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> list[Tensor] | None:
    """Each projection of norm(x). With an activation: act(first), times the second if there is one. Plus `residual`."""
    if not (_usable(x) and _norm_fits(norm, x) and all(fits(projection, x) for projection in projections)):
        return None
    x, width = x.contiguous(), x.shape[-1]
    rows, nothing = x.numel() // width, NOTHING[x.dtype]
    shapes = [(*x.shape[:-1], projection.out_features or projection.weight.shape[0]) for projection in projections]
    if residual is not None and not (residual.shape == shapes[-1] and residual.dtype == x.dtype and residual.is_cpu):
        return None
    if activation not in ACTIVATIONS or (activation and shapes[0] != shapes[-1]):
        return None
    outputs: list[Tensor] = []
    prepared: dict[str, Tensor] = {}
    for projection, shape in zip(projections, shapes, strict=True):
        weight, bias, scales, format, _ = projection
        gated = activation is not None and bool(outputs)
        out = outputs.pop() if gated else x.new_empty(shape)
        ending = (
            scales if format == "fp8" else NOTHING[torch.float32],
            nothing if bias is None else bias,
            0 if gated else ACTIVATIONS[activation],
            out if gated else nothing,
            residual.contiguous() if residual is not None and projection is projections[-1] else nothing,
            out,
        )
        sizes = (rows, width, shape[-1])
        if format not in prepared:
            prepared[format] = prepare(x, rows, norm, format)
        if format in BITS:
            integer_product(_integer_tile(rows, format), prepared[format], weight, scales, sizes, ending)
        elif rows <= _own_rows(x.dtype):
            dense_product(_dense_tile(rows), prepared[format], weight, sizes, ending)
        else:
            _library_product(prepared[format].view(rows, width), weight, ending)
        outputs.append(out)
    return outputs


def normalize(x: Tensor, norm: Norm) -> Tensor | None:
    return _normalized(x.contiguous(), norm, x.dtype) if _usable(x) and _norm_fits(norm, x) else None


def _usable(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in NOTHING and x.is_floating_point() and x.numel() > 0


def _holds(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return (
        tensor is not None
        and tensor.shape == shape
        and tensor.dtype == dtype
        and tensor.is_cpu
        and tensor.is_contiguous()
    )


def _norm_fits(norm: Norm | None, x: Tensor) -> bool:
    return norm is None or all(part is None or _holds(part, x.shape[-1:], x.dtype) for part in norm[:2])


def fits(projection: Projection, x: Tensor) -> bool:
    weight, bias, scales, format, outputs = projection
    outputs, width = outputs or weight.shape[0], x.shape[-1]
    if bias is not None and not _holds(bias, (outputs,), x.dtype):
        return False
    if format == "dense":
        return _holds(weight, (outputs, width), x.dtype)
    if format == "fp8":
        return _holds(weight, (outputs, width), torch.float8_e4m3fn) and _holds(scales, (outputs,), torch.float32)
    panels, groups = -(-outputs // PANEL), -(-width // GROUP)
    has_codes = _holds(weight, (panels, groups, BITS[format], PANEL), torch.int32)
    return INTEGER_PRODUCTS and has_codes and _holds(scales, (panels, groups, PANEL), torch.float16)


def _own_rows(dtype: torch.dtype) -> int:
    """Up to how many rows our dense product beats the library's, which first copies the weights into its own order."""
    return 16 if _MATRIX_UNIT and dtype == torch.bfloat16 else MAX_DENSE_ROWS // 2


def _dense_tile(rows: int) -> Tile:
    if rows <= 2:
        return Tile(rows, 4)
    if REGISTERS == 16:
        return Tile(4, 3)
    return Tile(4, 4) if rows <= 4 else Tile(8, 3)


def _integer_tile(rows: int, format: str) -> Tile:
    if rows <= 2:
        return Tile(rows, 16, BITS[format])
    if rows <= 4 or LANES < 16:
        return Tile(4, 16, BITS[format])
    return Tile(8, 16, BITS[format]) if rows <= 64 else Tile(6, 32, BITS[format])


def prepare(x: Tensor, rows: int, norm: Norm | None, format: str) -> Tensor:
    """The normalized rows, in the form that the product reads fastest."""
    if format in BITS:
        tile, width = _integer_tile(rows, format), x.shape[-1]
        codes = x.new_empty((rows + tile.rows) * -(-width // GROUP) * GROUP_WORDS, dtype=torch.int32)
        quantize_rows(tile, x, rows, width, _norm_arguments(norm, x.dtype), codes)
        return codes
    narrow = PAIRED_BFLOAT16 and format == "dense" if rows <= _own_rows(x.dtype) else _LIBRARY_BFLOAT16
    dtype = x.dtype if narrow and x.dtype == torch.bfloat16 else torch.float32
    return x if norm is None and dtype == x.dtype else _normalized(x, norm, dtype)


def _norm_arguments(norm: Norm | None, dtype: torch.dtype) -> tuple[Any, ...]:
    nothing = NOTHING.get(dtype, NOTHING[torch.float32])
    if norm is None:
        return nothing, nothing, 0.0, False
    return norm.weight, nothing if norm.bias is None else norm.bias, float(norm.eps), norm.centered


def _normalized(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    normalize_rows(x, x.numel() // x.shape[-1], x.shape[-1], _norm_arguments(norm, x.dtype), out)
    return out


def _library_product(x: Tensor, weight: Tensor, ending: tuple[Any, ...]) -> None:
    outputs, width = weight.shape
    step = outputs if weight.dtype == x.dtype else max(_WIDENED_WEIGHTS // width // 64, 4) * 64
    for column in range(0, outputs, step):
        block = weight.detach()[column : column + step]
        block = block if block.dtype == x.dtype else _normalized(block, None, x.dtype)
        # PyTorch gives float32 products to MKL, which runs at under half of oneDNN's rate on AMD's CPUs.
        onednn = _ONEDNN and x.dtype == torch.float32
        sums = torch.ops.mkldnn._linear_pointwise(x, block, None, "none", [], "") if onednn else F.linear(x, block)
        finish_rows(sums, len(x), len(block), column, outputs, ending)
