"""The kernels that have a backward pass. `ops.py` offers them plain tensors, and each declines by returning None."""

from collections.abc import Sequence

from torch import Tensor

from .kernel_inputs import Norm, Projection


def project_with_grad(
    x: Tensor, projections: Sequence[Projection], norm: Norm | None, activation: str | None, residual: Tensor | None
) -> Sequence[Tensor] | None:
    """`ops.project` where gradients are on, or autocast is."""
    return None


def drop_with_grad(x: Tensor, probability: float, residual: Tensor | None, scale: float) -> Tensor | None:
    """`ops.drop` in training."""
    return None


def grouped_linear_with_grad(x: Tensor, ends: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor | None:
    """`ops.grouped_linear`. `ends` says where each group's rows end."""
    return None
