"""`ops.project` as one Triton kernel: the norm, up to three products, the activation and the residual sum.

Decoding reads each weight once and is bound by memory, so what counts is few launches and no pause between them.
Dense weights with many rows are left to cuBLAS.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .gpu_runtime import on, overlaps, tl, triton, wait_for_inputs
from .gpu_weights import load_tile
from .kernel_inputs import FLOAT_DTYPES, Norm, Projection
from .quantization_formats import BITS

MOST_DENSE_ROWS = 32


class Tiling(NamedTuple):
    outputs: int  # per program
    columns: int  # per pass of its loop
    warps: int
    stages: int = 1


def choose_tiling(rows: int, width: int, outputs: int, format: str) -> Tiling:
    """Chosen from the compiler's output (registers, shared memory, load widths), and not yet from timings."""
    if rows > 1:
        return Tiling(32, 256, 4, 4) if format == "dense" and rows <= MOST_DENSE_ROWS else Tiling(32, 128, 4, 3)
    if format != "dense":
        return Tiling(8, 512, 4)
    # Eight columns to a thread lays the inputs out as the weights are, so the loop needs no shared memory.
    return Tiling(4, 1024, 4) if width % 1024 == 0 else Tiling(4, 512, 2)


@triton.jit
def _times_one_row(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.float32,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """Each tile is asked for a turn early, the first one while the kernel that writes `x` is still running."""
    tile = load_tile(weight, scales, outputs, 0, WIDTH, BITS, COLUMNS)
    wait_for_inputs(OVERLAP)
    if norm_weight is not None:
        every = tl.arange(0, triton.next_power_of_2(WIDTH))
        whole = tl.load(x + every, mask=every < WIDTH, other=0.0).to(tl.float32)
        mean = tl.sum(whole) / WIDTH if CENTERED else 0.0
        whole = tl.where(every < WIDTH, whole - mean, 0.0)
        inverse_deviation = tl.rsqrt(tl.sum(whole * whole) / WIDTH + eps)
    sums = tl.zeros((outputs.shape[0], COLUMNS // 8), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        following = load_tile(weight, scales, outputs, start + COLUMNS, WIDTH, BITS, COLUMNS)
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(x + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        if norm_weight is not None:
            inputs = (
                (inputs - mean) * inverse_deviation * tl.load(norm_weight + columns, mask=columns < WIDTH, other=0.0)
            )
            if norm_bias is not None:
                inputs += tl.load(norm_bias + columns, mask=columns < WIDTH, other=0.0)
        # Eight neighbours sit in one thread, so adding them up needs no exchange.
        sums += tl.sum(tl.reshape(tile.to(tl.float32) * inputs, (outputs.shape[0], COLUMNS // 8, 8)), axis=2)
        tile = following
    return tl.sum(sums, axis=1)[:, None]


@triton.jit
def _times_rows(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    wait_for_inputs(OVERLAP)
    sums = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[:, None]
        inputs = tl.load(x + rows[None, :] * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        tile = load_tile(weight, scales, outputs, start, WIDTH, BITS, COLUMNS)
        sums = tl.dot(tile.to(inputs.dtype), inputs, sums, input_precision="ieee")
    return sums


@triton.jit
def _activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "silu":
        x = x * tl.sigmoid(x)
    elif NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit(do_not_specialize=["row_count"])
def _project(
    x: tl.tensor,
    weights: tl.tuple,
    all_scales: tl.tuple,
    biases: tl.tuple,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    row_count: tl.int32,
    FIRST: tl.constexpr,
    LATER: tl.constexpr,
    CENTERED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first matrix has FIRST outputs and each other LATER. They lie side by side in `out`, unless one is a gate."""
    GATED: tl.constexpr = ACTIVATION is not None and len(weights) == 2
    SIDE_BY_SIDE: tl.constexpr = 1 if GATED else len(weights)
    block, size, offset = tl.program_id(0), FIRST, 0
    weight, scales, bias = weights[0], all_scales[0], biases[0]
    for index in tl.static_range(1, SIDE_BY_SIDE):
        beyond = block >= tl.cdiv(size, OUTPUTS)
        block, offset = tl.where(beyond, block - tl.cdiv(size, OUTPUTS), block), tl.where(beyond, offset + size, offset)
        size, weight = tl.where(beyond, LATER, size), tl.where(beyond, weights[index], weight)
        if scales is not None:
            scales = tl.where(beyond, all_scales[index], scales)
        if bias is not None:
            bias = tl.where(beyond, biases[index], bias)
    places = block * OUTPUTS + tl.arange(0, OUTPUTS)
    lines = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs, rows = tl.where(places < size, places, 0), tl.where(lines < row_count, lines, 0)

    for index in tl.static_range(2 if GATED else 1):
        if index == 1:
            weight, scales, bias = weights[1], all_scales[1], biases[1]
        shift = 0.0 if bias is None else tl.load(bias + outputs)[:, None]
        if ROWS == 1:
            sums = _times_one_row(
                x, weight, scales, outputs, norm_weight, norm_bias, eps, CENTERED, WIDTH, BITS, COLUMNS, OVERLAP
            )
        else:
            sums = _times_rows(x, weight, scales, outputs, rows, WIDTH, BITS, COLUMNS, OVERLAP)
        if BITS == 0 and scales is not None:
            sums *= tl.load(scales + outputs)[:, None]
        if index == 0:
            result = _activate(sums + shift, ACTIVATION)
        else:
            result *= sums + shift

    where = rows[None, :] * (FIRST + (SIDE_BY_SIDE - 1) * LATER) + offset + outputs[:, None]
    if residual is not None:
        result += tl.load(residual + where)
    tl.store(out + where, result, mask=(places < size)[:, None] & (lines < row_count)[None, :])


def _fits(x: Tensor, projections: Sequence[Projection], sizes: list[int], extras: list[Tensor | None]) -> bool:
    first = projections[0]
    if x.dtype not in FLOAT_DTYPES or x.numel() == 0 or len(set(sizes[1:])) > 1:
        return False
    if any((other.format, other.bias is None) != (first.format, first.bias is None) for other in projections):
        return False
    for weight, *_ in projections:
        inputs = -(-x.shape[-1] // 32) if first.format in BITS else x.shape[-1]
        if weight.device != x.device or weight.shape[1] != inputs or not weight.is_contiguous():
            return False
        if first.format == "dense" and (weight.dtype != x.dtype or x.numel() > MOST_DENSE_ROWS * x.shape[-1]):
            return False
    if any(extra is not None and (extra.device, extra.dtype) != (x.device, x.dtype) for extra in extras):
        return False
    return not (x.is_cuda and first.format == "fp8" and torch.cuda.get_device_capability(x.device) < (8, 9))


def project(
    x: Tensor, projections: Sequence[Projection], norm: Norm | None, activation: str | None, residual: Tensor | None
) -> Sequence[Tensor] | None:
    sizes = [projection.out_features or len(projection.weight) for projection in projections]
    if not _fits(x, projections, sizes, [residual, None if norm is None else norm.weight]):
        return None
    width, format = x.shape[-1], projections[0].format
    rows = x.numel() // width
    if norm is not None and rows > 1:  # every program would repeat it for every row
        gain, shift, eps, centered = norm
        x = F.layer_norm(x, (width,), gain, shift, eps) if centered else F.rms_norm(x, (width,), gain, eps)
        norm = None
    side_by_side = sizes if activation is None else sizes[:1]
    tiling = choose_tiling(rows, width, sum(side_by_side), format)
    block_rows = 1 if rows == 1 else min(max(16, triton.next_power_of_2(rows)), 64)
    out = x.new_empty(*x.shape[:-1], sum(side_by_side))
    weights, biases, scales, *_ = zip(*projections, strict=True)
    grid = (sum(triton.cdiv(size, tiling.outputs) for size in side_by_side), triton.cdiv(rows, block_rows))
    with on(x.device):
        _project[grid](
            x.contiguous(),
            weights,
            scales,
            biases,
            *((None, None) if norm is None else norm[:2]),
            None if residual is None else residual.contiguous(),
            out,
            0.0 if norm is None else float(norm.eps),
            rows,
            FIRST=sizes[0],
            LATER=sizes[-1],
            CENTERED=norm is not None and norm.centered,
            ACTIVATION=activation,
            WIDTH=width,
            BITS=BITS.get(format, 0),
            ROWS=block_rows,
            OUTPUTS=tiling.outputs,
            COLUMNS=min(tiling.columns * 2 // max(2, x.itemsize), max(32, triton.next_power_of_2(width))),
            OVERLAP=overlaps(x.device),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=overlaps(x.device),
        )
    return out.split(side_by_side, dim=-1)
