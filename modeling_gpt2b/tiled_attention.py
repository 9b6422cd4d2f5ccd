"""Attention a tile at a time, forward and backward: no tokens × tokens tensor, and work only where a mask has keys.

Each of the mask's `Spans` is one pass over the queries. The softmax goes on from one pass to the next through the
logarithm of its sum, from which the backward pass also forms the weights again. A pass runs as a CPU kernel, or
else as the plain PyTorch below.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .kernel_checks import masked_attention
from .kernel_inputs import AttentionPass
from .masks import Mask
from .ops import compute_dtype
from .spans import Spans, bias_by_distance, spans_of
from .training_ops import draw_seed, first_order_only

try:
    from .cpu_tiled_attention import backward_pass as cpu_backward_pass
    from .cpu_tiled_attention import forward_pass as cpu_forward_pass
    from .cpu_training import OWN_FLOAT32
except ImportError:
    OWN_FLOAT32 = False
    cpu_forward_pass = cpu_backward_pass = None  # type: ignore[assignment]

FEWEST_KERNEL_QUERIES = 16
TILE_QUERIES = 256
# A GPU's fused kernel with a dense mask is faster than plain tiles, so it serves while that mask is small.
FEWEST_GPU_SCORES = 4096**2
_LOWEST = -1e30


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float
) -> Tensor | None:
    """The output, or None where PyTorch's own attention serves as well."""
    if mask.custom is not None or dropout >= 1 or not _fits(query, key, value, mask):
        return None
    queries, keys, dtype = query.shape[2], key.shape[2], compute_dtype(query)
    fused = mask.is_simple and (queries == keys or not mask.pattern.causal) and not (dropout and not query.is_cuda)
    # Where PyTorch's products are slow, so is its fused attention.
    kernel_pays = queries >= FEWEST_KERNEL_QUERIES and (not fused or (OWN_FLOAT32 and queries >= 64))
    plain_pays = queries > TILE_QUERIES and not fused and (query.is_cpu or queries * keys >= FEWEST_GPU_SCORES)
    trains = any(states.requires_grad for states in (query, key, value))
    if kernel_pays and _has_kernel(query):
        masked_attention.passes(query.device, attend_in_tiles, dtype, query.shape[3], trains)  # or the kernel is gone
    if not (kernel_pays if _has_kernel(query) else plain_pays):
        return None
    return attend_in_tiles(query.to(dtype), key.to(dtype), value.to(dtype), mask, scale, dropout)


def attend_in_tiles(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
    spans = spans_of(mask)
    biases = [bias_by_distance(mask, part) for part in spans]
    seeds = [draw_seed() if dropout else 0 for _ in spans]
    return _TiledAttention.apply((spans, seeds, scale, dropout), query, key, value, *biases)


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> bool:
    """Kernels read memory unchecked. What does not fit gets PyTorch's own error."""
    batch, heads, queries, head_dim = query.shape
    keys = mask.keys.positions.shape[1]
    rows = {len(part) for part in (*mask.queries, *mask.keys) if part is not None}
    return (
        key.shape == value.shape == (batch, key.shape[1], keys, head_dim)
        and query.device == key.device == value.device == mask.keys.positions.device
        and query.device.type != "meta"
        and min(query.numel(), key.numel()) > 0
        and heads % key.shape[1] == 0
        and mask.queries.positions.shape[1] == queries
        and rows <= {1, batch}
        and (mask.bias is None or len(mask.bias.values) == heads)
    )


def _has_kernel(query: Tensor) -> bool:
    fits = cpu_forward_pass is not None and query.is_cpu and query.dtype != torch.float64
    return fits and query.device not in masked_attention.failed


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, query: Tensor, key: Tensor, value: Tensor, *biases: Tensor | None) -> Tensor:
        batch, heads, queries, head_dim = query.shape
        output = query.new_empty(batch, queries, heads, head_dim)
        log_sums = query.new_empty(batch, heads, queries, dtype=torch.promote_types(query.dtype, torch.float32))
        forward = cpu_forward_pass if _has_kernel(query) else forward_pass
        with torch.autocast(query.device.type, enabled=False):
            for job in _passes(settings, query, key, value, biases):
                forward(job, output.transpose(1, 2), log_sums)
        ctx.settings = settings
        ctx.save_for_backward(query, key, value, output, log_sums, *biases)
        return output

    @staticmethod
    @first_order_only('Load the model with `attn_implementation="eager"`.')
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums, *biases = ctx.saved_tensors
        batch, heads, _, head_dim = query.shape
        grads = [query.new_empty(batch, part.shape[2], heads, head_dim).transpose(1, 2) for part in (query, key, value)]
        backward = cpu_backward_pass if _has_kernel(query) else backward_pass
        grad_biases = []
        with torch.autocast(query.device.type, enabled=False):
            for job, wanted in zip(
                _passes(ctx.settings, query, key, value, biases), ctx.needs_input_grad[4:], strict=True
            ):
                by_row = job.bias.new_zeros(batch, *job.bias.shape) if wanted and job.bias is not None else None
                backward(job, output.transpose(1, 2), log_sums.contiguous(), grad.transpose(1, 2), grads, by_row)
                grad_biases.append(None if by_row is None else by_row.sum(dim=0))
        if key.shape[1] < heads:
            grads[1:] = (part.unflatten(1, (key.shape[1], -1)).sum(dim=2) for part in grads[1:])
        return None, *grads, *grad_biases


def _passes(settings: Any, query: Tensor, key: Tensor, value: Tensor, biases: Any) -> Iterator[AttentionPass]:
    all_spans, seeds, scale, dropout = settings
    for index, (spans, bias, seed) in enumerate(zip(all_spans, biases, seeds, strict=True)):
        yield AttentionPass(query, key, value, bias, spans, scale, dropout, seed, resumes=index > 0)


def _in_order(states: Tensor, order: Tensor) -> tuple[Tensor, ...]:
    """The index that takes [batch, heads, tokens, ...] in an order of tokens."""
    rows, heads = (torch.arange(size, device=order.device) for size in states.shape[:2])
    return rows[:, None, None], heads[:, None], order[:, None]


def _tiles(job: AttentionPass, wide: torch.dtype) -> Iterator[tuple[Any, ...]]:
    """For a few queries at a time: where they, their keys and their bias are, the inputs, the scores and dropout."""
    spans: Spans = job.spans
    groups, device = job.query.shape[1] // job.key.shape[1], job.query.device
    generator = torch.Generator(device).manual_seed(job.seed) if job.dropout else None
    empty = spans.starts >= spans.stops
    starts = spans.starts.masked_fill(empty, job.key.shape[2]).amin(dim=0).tolist()
    stops = spans.stops.masked_fill(empty, 0).amax(dim=0).tolist()
    for first in range(0, len(starts), TILE_QUERIES):
        tile = slice(first, first + TILE_QUERIES)
        start, stop = min(starts[tile]), max(stops[tile])
        if start >= stop:
            continue
        rows, heads, tokens = at_keys = _in_order(job.query, spans.key_order[:, start:stop])
        at_queries = _in_order(job.query, spans.query_order[:, tile])
        query = job.query[at_queries].to(wide) * job.scale
        key, value = (states[rows, heads // groups, tokens].to(wide) for states in (job.key, job.value))
        scores, places, at_bias = query @ key.mT, torch.arange(start, stop, device=device), None
        if job.bias is not None:
            at_bias = (places - spans.centres[:, None, tile, None] + job.bias.shape[1] // 2).flatten(2)
            at_bias = at_bias.expand(*scores.shape[:2], -1)
            scores += job.bias.expand(len(scores), -1, -1).gather(2, at_bias).view_as(scores)
        hidden = (places < spans.starts[:, None, tile, None]) | (places >= spans.stops[:, None, tile, None])
        factors: Tensor | float = 1.0
        if job.dropout:
            factors = torch.empty_like(scores).uniform_(generator=generator).ge_(job.dropout).div_(1 - job.dropout)
        yield at_queries, at_keys, at_bias, query, key, value, scores.masked_fill_(hidden, -torch.inf), factors


def forward_pass(job: AttentionPass, output: Tensor, log_sums: Tensor) -> None:
    """Write `output`, [batch, heads, queries, head_dim], and `log_sums`, or go on from them if the pass resumes."""
    if not job.resumes:
        output.zero_()
        log_sums.fill_(_LOWEST)
    for at_queries, _, _, _, _, value, scores, factors in _tiles(job, log_sums.dtype):
        before = log_sums[at_queries][..., None]
        after = torch.logaddexp(before, scores.logsumexp(dim=-1, keepdim=True))
        mixed = scores.sub_(after).exp_().mul_(factors) @ value
        output[at_queries] = (mixed + output[at_queries] * (before - after).exp()).to(output.dtype)
        log_sums[at_queries] = after[..., 0]


def backward_pass(
    job: AttentionPass, output: Tensor, log_sums: Tensor, grad: Tensor, grads: list[Tensor], grad_bias: Tensor | None
) -> None:
    """Write `grads` for the three inputs, or add to them if the pass resumes. Each has as many heads as the queries."""
    wide = log_sums.dtype
    grad_query, grad_key, grad_value = sums = [torch.zeros_like(part, dtype=wide) for part in grads]
    for at_queries, at_keys, at_bias, query, key, value, scores, factors in _tiles(job, wide):
        weights, grad_tile = scores.sub_(log_sums[at_queries][..., None]).exp_(), grad[at_queries].to(wide)
        means = (grad_tile * output[at_queries]).sum(dim=-1, keepdim=True)
        grad_scores = (grad_tile @ value.mT).mul_(factors).sub_(means).mul_(weights)
        grad_query[at_queries] = grad_scores @ key * job.scale
        grad_key[at_keys] += grad_scores.mT @ query
        grad_value[at_keys] += weights.mul_(factors).mT @ grad_tile
        if grad_bias is not None:
            grad_bias.scatter_add_(2, at_bias, grad_scores.flatten(2).to(grad_bias.dtype))
    for part, summed in zip(grads, sums, strict=True):
        (part.add_ if job.resumes else part.copy_)(summed)
