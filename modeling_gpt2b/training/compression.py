"""Holds the activations that the backward pass needs as 8-bit integers, with one scale for every 64 of them."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

try:
    from .cpu_kernels import compress_groups, expand_groups
except ImportError:
    compress_groups = expand_groups = None  # type: ignore[assignment]

GROUP = 64


def compressed_activations(model: nn.Module) -> Any:
    raise NotImplementedError
