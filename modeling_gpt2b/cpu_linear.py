"""A norm, linear layers, an activation and a residual on the CPU, by the product that suits the rows and the weights.

Kernels read memory unchecked, so every shape is checked here. Whatever does not fit is declined with None, and the
plain modules, which are the reference, then compute it or raise their own error.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu_panels import as_panels, panel_product
from .cpu_pointwise import ACTIVATIONS, finish_rows, normalize_rows
from .cpu_products import MAX_DENSE_ROWS, dense_product, integer_product, quantize_rows
from .cpu_tiles import AMD, GROUP_WORDS, PAIRED_BFLOAT16, Tile
from .cpu_vectors import FEATURES, LANES, REGISTERS
from .huge_pages import allocate
from .kernel_inputs import FLOAT_DTYPES, Norm, Projection
from .quantization_formats import BITS, GROUP, PANEL

# Null pointers, for the arguments that a call does without.
NOTHING = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in (*FLOAT_DTYPES, torch.int64)}
# Where PyTorch's product for many rows is the best: on matrix units, and in float32 where its library is at home.
_LIBRARY_DTYPES = {
    torch.float32: not AMD,
    torch.bfloat16: bool({"amx-bf16", "bf16"} & FEATURES),
    torch.float16: "amx-fp16" in FEATURES,
}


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
        out = outputs.pop() if gated else allocate(shape, x.dtype)
        ending = (
            scales if format == "fp8" else NOTHING[torch.float32],
            nothing if bias is None else bias,
            0 if gated else ACTIVATIONS[activation],
            out if gated else nothing,
            residual.contiguous() if residual is not None and projection is projections[-1] else nothing,
            out,
        )
        sizes = (rows, width, shape[-1])
        route = _route(projection, x, rows)
        if route not in prepared:
            prepared[route] = prepare(x, rows, norm, route)
        if route in BITS:
            integer_product(_integer_tile(rows, route), prepared[route], weight, scales, sizes, ending)
        elif route == "library":
            finish_rows(F.linear(prepared[route], weight), rows, shape[-1], ending)
        elif route.endswith("panels"):
            panel_product(prepared[route], rows, weight, ending)
        else:
            dense_product(_dense_tile(rows), prepared[route], weight, sizes, ending)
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
    return has_codes and _holds(scales, (panels, groups, PANEL), torch.float16)


def _route(projection: Projection, x: Tensor, rows: int) -> str:
    """Which product to use: an integer format, "library", or "rows" or "panels", either of them perhaps "paired"."""
    weight = projection.weight
    if projection.format in BITS:
        return projection.format
    paired = PAIRED_BFLOAT16 and weight.dtype == torch.bfloat16
    if rows <= MAX_DENSE_ROWS:
        return "paired rows" if paired else "rows"
    if _LIBRARY_DTYPES.get(weight.dtype):
        return "library"
    whole_pairs = not (x.shape[-1] % 2 or x.storage_offset() % 2 or weight.storage_offset() % 2)
    return "paired panels" if paired and whole_pairs else "panels"


def _dense_tile(rows: int) -> Tile:
    """Up to four rows, all tiles add in the same order, so speculation changes no bit."""
    if rows <= 2:
        return Tile(rows, 4)
    if REGISTERS == 16:
        return Tile(4, 3)
    if rows <= 4:
        return Tile(4, 4)
    return Tile(8, 6) if LANES == 16 else Tile(8, 3)


def _integer_tile(rows: int, format: str) -> Tile:
    if rows <= 2:
        return Tile(rows, 16, BITS[format])
    if rows <= 4 or LANES < 16:
        return Tile(4, 16, BITS[format])
    return Tile(8, 16, BITS[format]) if rows <= 64 else Tile(6, 32, BITS[format])


def prepare(x: Tensor, rows: int, norm: Norm | None, route: str) -> Tensor:
    """The normalized rows, in the form that a route's product reads."""
    if route in BITS:
        tile, width = _integer_tile(rows, route), x.shape[-1]
        codes = x.new_empty((rows + tile.rows) * -(-width // GROUP) * GROUP_WORDS, dtype=torch.int32)
        quantize_rows(tile, x, rows, width, _norm_arguments(norm, x.dtype), codes)
        return codes
    dtype = x.dtype if route.startswith(("paired", "library")) else torch.float32
    x = x if norm is None and dtype == x.dtype else _normalized(x, norm, dtype)
    return as_panels(x) if route.endswith("panels") else x


def _norm_arguments(norm: Norm | None, dtype: torch.dtype) -> tuple[Any, ...]:
    nothing = NOTHING[dtype]
    if norm is None:
        return nothing, nothing, 0.0, False
    return norm.weight, nothing if norm.bias is None else norm.bias, float(norm.eps), norm.centered


def _normalized(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    normalize_rows(x, x.numel() // x.shape[-1], x.shape[-1], _norm_arguments(norm, x.dtype), out)
    return out
