"""What `ops.py` hands to a kernel in place of a module: plain tensors and the few facts needed to use them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # of the activations that kernels take
# What each activation that kernels know by name computes.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class Projection(NamedTuple):
    """One linear layer. `format` is "dense", or the quantization that `weight` and `scales` are held in.

    The integer formats pad the weight, so there `out_features` gives the true number of outputs.
    """

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    format: str = "dense"
    out_features: int | None = None


class Norm(NamedTuple):
    """A LayerNorm (`centered`) or an RMSNorm over the last dimension."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


class AttentionPass(NamedTuple):
    """One pass of `tiled_attention.py`. The three inputs are [batch, heads, tokens, head_dim]."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None  # from `spans.bias_by_distance`
    spans: Any  # a `spans.Spans`
    scale: float
    dropout: float
    seed: int
    resumes: bool  # whether an earlier pass has taken other keys of the same queries
