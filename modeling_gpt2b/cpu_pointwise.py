"""CPU kernels for the small steps around a matrix product: the norm before it, and what follows it."""

import math
from typing import Any

from .cpu_runtime import helper, kernel, share
from .cpu_vectors import LANES, exp, keep_first, load, magnitude, maximum, splat, store, total

ACTIVATIONS = {None: 0, "gelu": 1, "gelu_tanh": 2, "relu": 3, "silu": 4}


@helper
def norm_statistics(row: Any, width: int, norm: Any) -> tuple[Any, Any]:
    """What a norm (weight, bias, eps, centered) subtracts from a row, and what it then multiplies by."""
    weight, _, eps, centered = norm
    mean = squares = splat(0)
    if centered:
        for i in range(0, width, LANES):
            mean += load(row + i, width - i)
        mean = splat(total(mean) / width)
    for i in range(0, width if weight else 0, LANES):
        deviation = keep_first(load(row + i, width - i) - mean, width - i, 0)
        squares += deviation * deviation
    return mean, splat(1 / math.sqrt(total(squares) / width + eps))


@helper
def normalized(row: Any, i: int, left: int, norm: Any, statistics: Any) -> Any:
    """One vector of a row, normalized if the norm has a weight."""
    weight, bias, _, _ = norm
    value = load(row + i, left)
    if weight:
        value = (value - statistics[0]) * statistics[1] * load(weight + i, left)
    if bias:
        value += load(bias + i, left)
    return value


@kernel
def normalize_rows(thread: int, threads: int, x: Any, rows: int, width: int, norm: Any, out: Any) -> None:
    start, stop = share(rows, thread, threads)
    for row in range(start, stop):
        statistics = norm_statistics(x + row * width, width, norm)
        for i in range(0, width, LANES):
            store(out + row * width + i, normalized(x + row * width, i, width - i, norm, statistics), width - i)


@helper
def _activate(x: Any, activation: int) -> Any:
    if activation == 1:  # The normal distribution's tail by Abramowitz and Stegun's 7.1.26, within 1e-7.
        t = 1 / (1 + magnitude(x) * 0.23164189)
        series = t * (0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576014 + t * 0.530702715))))
        return maximum(x, 0) - magnitude(x) * series * exp(x * x * -0.5)
    if activation == 3:
        return maximum(x, 0)
    # Both that remain are x · sigmoid(y).
    y = x * (1.5957691216 + 0.0713548163 * x * x) if activation == 2 else x
    return x / (1 + exp(0 - y))


@helper
def finish(sums: Any, count: int, column: int, place: int, ending: Any) -> None:
    """out = activation(sums · scales + bias) · factor + residual, for `count` outputs from `column` on.

    `place` is where they start in the tensors that have rows. Each of the steps is optional.
    """
    scales, bias, activation, factor, residual, out = ending
    for i in range(0, count, LANES):
        left = count - i
        value = load(sums + i, left)
        if scales:
            value *= load(scales + column + i, left)
        if bias:
            value += load(bias + column + i, left)
        if activation:
            value = _activate(value, activation)
        if factor:
            value *= load(factor + place + i, left)
        if residual:
            value += load(residual + place + i, left)
        store(out + place + i, value, left)


@kernel
def finish_rows(thread: int, threads: int, sums: Any, rows: int, outputs: int, ending: Any) -> None:
    """`finish` for a product made elsewhere."""
    start, stop = share(rows, thread, threads)
    for row in range(start, stop):
        finish(sums + row * outputs, outputs, 0, row * outputs, ending)
