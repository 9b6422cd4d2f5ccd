"""Attention a tile at a time."""

from torch import Tensor

from .masks import Mask


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float
) -> Tensor | None:
    return None
