"""The experts of a few tokens on the CPU, reading only the chosen ones. `GPT2BExperts.forward` is the reference."""

from typing import Any

import torch
from torch import Tensor

from .cpu_linear import NOTHING, fits, prepare
from .cpu_pointwise import ACTIVATIONS, finish
from .cpu_products import own_outputs
from .cpu_runtime import kernel, share
from .cpu_tiles import PAIRED_BFLOAT16, STRIP, Tile, dense_tile
from .cpu_vectors import LANES, fields, load, scratch, splat, store
from .kernel_inputs import Projection

MAX_PICKS = 64  # a pick is one token's choice of one expert
_SUMS = MAX_PICKS * STRIP


@kernel
def _picked_product(
    thread: int, threads: int, tile: Any, x: Any, weight: Any, chosen: Any, sizes: Any, ending: Any
) -> None:
    """Row p of the result is `finish` of x[p // repeats] through expert chosen[p]. `stacked` is an expert's rows."""
    _, tile_outputs, _ = fields(tile)
    picks, repeats, width, outputs, experts, stacked = sizes
    scales, bias, activation, factor, residual, out = ending
    sums = scratch(_SUMS)
    start, stop = own_outputs(outputs, tile_outputs, thread, threads)
    for expert in range(experts):
        first, last = picks, 0
        for pick in range(picks):
            if chosen[pick] == expert:
                first, last = min(first, pick), pick + 1
        own_ending = (scales, bias + expert * stacked if bias else bias, activation, factor, residual, out)
        for strip in range(start, stop if last else start, STRIP):
            count = min(STRIP, stop - strip)
            for column in range(0, count, tile_outputs):
                weights = weight + (expert * stacked + strip + column) * width
                part, walk = (1, count - column, width), (width, tile_outputs * width)
                for pick in range(first, last):
                    if chosen[pick] == expert:
                        target = sums + pick * STRIP + column
                        dense_tile(tile, x + pick // repeats * width, weights, part, walk, target)
            for pick in range(first, last):
                if chosen[pick] == expert:
                    finish(sums + pick * STRIP, count, strip, pick * outputs + strip, own_ending)


@kernel
def _mix(thread: int, threads: int, rows: Any, shares: Any, tokens: int, each: int, width: int, out: Any) -> None:
    start, stop = share(tokens, thread, threads)
    for token in range(start, stop):
        for i in range(0, width, LANES):
            mixed = splat(0)
            for pick in range(token * each, (token + 1) * each):
                mixed += shares[pick] * load(rows + pick * width + i, width - i)
            store(out + token * width + i, mixed, width - i)


def _through(x: Tensor, stack: Projection, chosen: Tensor, activation: str | None, parts: int) -> Tensor | None:
    """Each pick's row. With two `parts`, an expert's first half gates its second."""
    experts, stacked, width = stack.weight.shape
    whole = Projection(stack.weight.flatten(0, 1), None if stack.bias is None else stack.bias.flatten())
    if not fits(whole, x):
        return None
    picks, outputs, nothing = chosen.numel(), stacked // parts, NOTHING[x.dtype]
    out, rows = x.new_empty(picks, outputs), prepare(x, len(x), None, "paired rows" if PAIRED_BFLOAT16 else "rows")
    for part in range(parts):
        bias = nothing if whole.bias is None else whole.bias[part * outputs :]
        steps = (0, out) if part else (ACTIVATIONS[activation], nothing)
        sizes = (picks, picks // len(x), width, outputs, experts, stacked)
        ending = (NOTHING[torch.float32], bias, *steps, nothing, out)
        _picked_product(Tile(1, 4), rows, whole.weight[part * outputs :], chosen, sizes, ending)
    return out


def mix_experts(
    x: Tensor, chosen: Tensor, shares: Tensor, widening: Projection, down: Projection, activation: str
) -> Tensor | None:
    """[tokens, width] through the `chosen` ones of stacked experts, mixed by `shares`. None declines."""
    if not 0 < chosen.numel() <= MAX_PICKS or chosen.shape != shares.shape or len(chosen) != len(x):
        return None
    chosen, parts = chosen.contiguous(), widening.weight.shape[1] // down.weight.shape[2]
    inner = _through(x.contiguous(), widening, chosen, activation, parts)
    rows = None if inner is None else _through(inner, down, chosen, None, 1)
    if rows is None:
        return None
    out = x.new_empty(len(x), rows.shape[1])
    _mix(rows, shares.contiguous(), len(x), chosen.shape[1], rows.shape[1], out)
    return out
