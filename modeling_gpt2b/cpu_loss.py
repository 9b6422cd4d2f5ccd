"""Cross-entropy and its gradient on the CPU, one row of logits at a time while it is in the cache."""

import math
from typing import Any

import torch
from torch import Tensor

from .cpu_runtime import kernel, share
from .cpu_vectors import LANES, exp, keep_first, largest, load, maximum, splat, store, total


def cross_entropy_in_place(logits: Tensor, targets: Tensor, vocab_size: int, gain: float) -> Tensor:
    """As its namesake in `loss.py`, for contiguous logits. A negative target is not scored."""
    if targets.max() >= vocab_size:
        raise IndexError(f"A label is outside the vocabulary of {vocab_size} tokens.")
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    _cross_entropy(logits, targets.long().contiguous(), losses, (*logits.shape, vocab_size), gain)
    return losses.sum()


@kernel
def _cross_entropy(thread: int, threads: int, logits: Any, targets: Any, losses: Any, sizes: Any, gain: float) -> None:
    rows, width, vocab_size = sizes
    start, stop = share(rows, thread, threads)
    for row in range(start, stop):
        line, top, summed = logits + row * width, splat(-math.inf), splat(0)
        if targets[row] < 0:
            losses[row] = 0
            for i in range(0, width, LANES):
                store(line + i, summed, width - i)
            continue
        for i in range(0, vocab_size, LANES):
            top = maximum(top, keep_first(load(line + i, vocab_size - i), vocab_size - i, -math.inf))
        peak = largest(top)
        for i in range(0, vocab_size, LANES):
            summed += keep_first(exp(load(line + i, vocab_size - i) - peak), vocab_size - i, 0)
        divisor, wanted = total(summed), line[targets[row]] - peak
        losses[row] = math.log(divisor) - wanted
        for i in range(0, width, LANES):
            grad = exp(load(line + i, width - i) - peak) * (gain / divisor)
            store(line + i, keep_first(grad, vocab_size - i, 0), width - i)
        line[targets[row]] = (math.exp(wanted) / divisor - 1) * gain
