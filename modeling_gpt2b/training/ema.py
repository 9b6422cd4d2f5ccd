"""An exponential moving average of the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .optimizers import local


class WeightAverage:
    """Kept in fp32, and sharded as the weights are.

    As with Adam's moments, the average is divided by the total weight of the updates so far. The weights from before
    training are therefore no part of it, however short the run.
    """

    def __init__(self, weights: dict[str, Tensor], decay: float) -> None:
        self.weights, self.decay, self.updates = weights, decay, 0
        self.averages = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in weights.items()}

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        share = (1 - self.decay) / (1 - self.decay**self.updates)
        for name, weight in self.weights.items():
            local(self.averages[name]).lerp_(local(weight).float(), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the average as its weights inside this block."""
        latest = {}
        try:
            with torch.no_grad():
                for name, weight in self.weights.items() if self.updates else ():
                    latest[name] = local(weight).to("cpu", copy=True)
                    local(weight).copy_(local(self.averages[name]))
            yield
        finally:
            with torch.no_grad():
                for name, values in latest.items():
                    local(self.weights[name]).copy_(values)
