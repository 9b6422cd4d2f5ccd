"""Reduces tensors to a few figures, in pieces, so that no second copy of a large one is ever held."""

import math

import torch
from torch import Tensor

from ..masks import Mask
from .results import AttentionStatistics, Histogram, Summary

BINS = 48
MAP_TOKENS = 24


def _piece_size(tensor: Tensor) -> int:
    """What a CPU's cache holds, or what keeps a GPU busy."""
    return 1 << 18 if tensor.is_cpu else 1 << 24


def summarize(tensor: Tensor, histogram: bool = False) -> Summary:
    values, nan, inf = tensor.detach().flatten(), 0, 0
    low, high = map(float, values.aminmax())
    if not math.isfinite(high - low):
        nan, inf, values = int(values.isnan().sum()), int(values.isinf().sum()), values[values.isfinite()]
        if not len(values):
            return Summary(math.nan, math.nan, math.nan, 0.0, nan, inf)
        low, high = map(float, values.aminmax())
    largest = max(-low, high)
    unit = _unit(largest)
    if low == high:
        low, high = low - unit, high + unit
    pieces, counts = [], []
    for piece in values.split(_piece_size(values)):
        piece = _widened(piece) / unit
        if histogram:  # `histc` raises on a GPU when deterministic algorithms are asked for
            places = (piece - low / unit).mul_(BINS * unit / (high - low)).clamp_(0, BINS - 1)
            counts.append(places.to(torch.uint8).bincount(minlength=BINS))
        nonzero, mean = piece.sign().abs_().sum(), piece.mean()
        pieces.append(torch.stack((mean.new_tensor(len(piece)), nonzero, mean, piece.sub_(mean).square_().sum())))
    sizes, nonzero, means, squares = torch.stack(pieces).cpu().double().T
    mean = (sizes * means).sum() / len(values)
    variance = (squares + sizes * (means - mean) ** 2).sum() / len(values)
    bins = Histogram(low, high, torch.stack(counts).sum(dim=0).tolist()) if histogram else None
    zeros = 1 - float(nonzero.sum()) / len(values)
    return Summary(float(mean) * unit, math.sqrt(variance) * unit, largest, zeros, nan, inf, bins)


def median_size(tokens: Tensor, largest: float) -> float:
    """The median root mean square of the rows of [tokens, features]."""
    unit = _unit(largest)
    pieces = tokens.split(max(_piece_size(tokens) // tokens.shape[1], 1))
    squares = torch.cat([(_widened(piece) / unit).square_().mean(dim=1) for piece in pieces])
    return math.sqrt(squares.median()) * unit


def _unit(largest: float) -> float:
    """A power of two to measure in, since the squares of an exploded or vanished layer are beyond float32."""
    return 2.0 ** max(math.frexp(largest)[1] - 1, -126)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def summarize_attention(query: Tensor, key: Tensor, mask: Mask, scale: float, real: Tensor) -> AttentionStatistics:
    """From queries and keys as [batch, heads, tokens, head_dim], over the queries where `real`, [batch, tokens], is."""
    rows, heads, length = query.shape[:3]
    key = _widened(key).repeat_interleave(heads // key.shape[1], dim=1)
    shown = real[0].nonzero()[:MAP_TOKENS, 0]

    def logits(queries: slice | Tensor) -> Tensor:
        return (_widened(query[:, :, queries]) * scale) @ key.mT + mask.additive(key.dtype, queries)

    entropy, uniform, largest = [], [], []
    step = max(_piece_size(query) // (rows * heads * key.shape[2]), 16)
    for queries in (slice(start, start + step) for start in range(0, length, step)):
        scores, counted = logits(queries).transpose(1, 2)[real[:, queries]], real[:, queries]
        logarithms = scores.log_softmax(dim=-1).clamp_(min=-80)  # below this, exp is slow and adds nothing
        entropy.append(-(logarithms.exp() * logarithms).sum(dim=-1))
        largest.append(scores.amax(dim=(1, 2)))
        uniform.append(mask.visible(queries).sum(dim=-1).clamp(min=1).log().mean(dim=1).expand_as(counted)[counted])
    maps = logits(shown)[0].softmax(dim=-1)
    return AttentionStatistics(
        entropy=torch.cat(entropy).mean(dim=0).tolist(),
        uniform_entropy=float(torch.cat(uniform).mean()),
        largest_logit=float(torch.cat(largest).max()),
        maps=(maps[..., shown] if key.shape[2] == length else maps[..., :MAP_TOKENS]).float().cpu().numpy(),
    )
