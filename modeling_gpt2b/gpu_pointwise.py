"""The small Triton kernels around a matmul of several rows. Unlike PyTorch's, they overlap with their neighbours."""

import torch
from torch import Tensor

from .gpu_runtime import on, overlaps, tl, triton, wait_for_inputs
from .kernel_inputs import Norm

_BLOCK = 512


@triton.jit
def norm_statistics(row: tl.tensor, eps: tl.float32, CENTERED: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A row's mean, or 0 for RMSNorm, and the inverse of its standard deviation about that."""
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    values = tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    mean = tl.sum(values) / WIDTH if CENTERED else 0.0
    values = tl.where(columns < WIDTH, values - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(values * values) / WIDTH + eps)


@triton.jit
def normalized(
    values: tl.tensor, statistics: tl.tuple, weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    values = (values - statistics[0]) * statistics[1] * tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < WIDTH, other=0.0)
    return values


@triton.jit
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, triton.next_power_of_2(WIDTH))
    wait_for_inputs(OVERLAP)
    values = tl.load(x + start + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    values = normalized(values, norm_statistics(x + start, eps, CENTERED, WIDTH), weight, bias, columns, WIDTH)
    tl.store(out + start + columns, values, mask=columns < WIDTH)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    x, width, overlap = x.contiguous(), x.shape[-1], overlaps(x.device)
    out = torch.empty_like(x)
    with on(x.device):
        _normalize[(x.numel() // width,)](
            x, *norm[:2], out, float(norm.eps), norm.centered, width, overlap, num_warps=8, launch_pdl=overlap
        )
    return out


@triton.jit
def _add_splits(
    splits: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    where, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    sums = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        sums += tl.load(bias + columns, mask=inside)
    wait_for_inputs(OVERLAP)
    for split in tl.static_range(SPLITS):
        sums += tl.load(splits + split * tl.num_programs(0).to(tl.int64) * WIDTH + where, mask=inside)
    if residual is not None:
        sums += tl.load(residual + where, mask=inside)
    tl.store(out + where, sums, mask=inside)


def add_splits(splits: Tensor, bias: Tensor | None, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`splits.sum(0) + bias + residual`."""
    out, width, overlap = splits.new_empty(splits.shape[1:], dtype=dtype), splits.shape[-1], overlaps(splits.device)
    with on(splits.device):
        _add_splits[(out.numel() // width, triton.cdiv(width, _BLOCK))](
            splits, bias, residual, out, len(splits), width, _BLOCK, overlap, launch_pdl=overlap
        )
    return out
