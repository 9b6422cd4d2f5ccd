"""Attention of a few queries over a cache on the CPU. `backends.eager_attention` is its reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cache import RingCache
from .cpu_linear import NOTHING
from .cpu_runtime import helper, kernel, share
from .cpu_tiles import Tile, dense_tile, prefetch
from .cpu_vectors import LANES, exp, fields, keep_first, largest, load, maximum, scratch, splat, store, total
from .kernel_inputs import FLOAT_DTYPES

MAX_QUERIES = 16
MAX_HEAD_DIM = 512
_CHUNK = 256  # keys to one step of the running softmax
_SCORES = _CHUNK + LANES
_HIDDEN = -1e38  # an additive mask hides a key with the lowest number
_KEY_TILE = Tile(1, min(LANES, 8))


class _Head(NamedTuple):
    width: int


@helper
def _score(tile: Any, query: Any, keys: Any, count: int, width: int, added: Any, scores: Any) -> float:
    """Write the scores of `count` keys, and return the highest. Keys that `added` hides are not read."""
    _, step, _ = fields(tile)
    for first in range(0, count, step):
        left = min(step, count - first)
        if added and largest(keep_first(load(added + first, left), left, _HIDDEN)) <= _HIDDEN:
            store(scores + first, splat(0), LANES)
        else:
            dense_tile(tile, query, keys + first * width, (1, left, width), (width, 16 * width), scores + first)
    highest = splat(_HIDDEN)
    for first in range(0, count, LANES):
        value = load(scores + first, LANES)
        if added:
            value += load(added + first, count - first)
        value = keep_first(value, count - first, 2 * _HIDDEN)
        store(scores + first, value, LANES)
        highest = maximum(highest, value)
    return largest(highest)


@kernel
def _attend(
    thread: int, threads: int, tile: Any, head: Any, sizes: Any, tensors: Any, strides: Any, slot: Any, scale: float
) -> None:
    (width,) = fields(head)
    batch, heads, groups, queries, size = sizes
    query, keys, values, added, out = tensors
    query_strides, key_strides, value_strides, added_strides = strides
    scaled, mixed, scores = scratch(MAX_HEAD_DIM), scratch(MAX_HEAD_DIM), scratch(_SCORES)
    past = slot[0] if slot else size - queries
    start, stop = share(batch * heads * queries, thread, threads)
    for task in range(start, stop):
        b, h, t = task // (heads * queries), task // queries % heads, task % queries
        source = query + b * query_strides[0] + h * query_strides[1] + t * query_strides[2]
        own_keys = keys + b * key_strides[0] + h // groups * key_strides[1]
        own_values = values + b * value_strides[0] + h // groups * value_strides[1]
        own_added = added + b * added_strides[0] + h * added_strides[1] + t * added_strides[2]
        for i in range(0, width, LANES):
            store(scaled + i, load(source + i, width - i) * scale, LANES)
            store(mixed + i, splat(0), LANES)
        seen = min(size, past + queries) if added else past + t + 1
        peak, mass = largest(splat(_HIDDEN)), splat(0)
        for first in range(0, seen, _CHUNK):
            count = min(_CHUNK, seen - first)
            hidden = own_added + first if added else added
            higher = max(peak, _score(tile, scaled, own_keys + first * width, count, width, hidden, scores))
            fade, peak = exp(peak - higher), higher
            mass *= fade
            for i in range(0, count, LANES):
                weights = exp(load(scores + i, LANES) - peak)
                mass += weights
                store(scores + i, weights, LANES)
            for i in range(0, width, LANES):
                store(mixed + i, load(mixed + i, LANES) * fade, LANES)
            for key in range(count):
                weight, row = scores[key], own_values + (first + key) * width
                if weight != 0:
                    for i in range(0, width, LANES):
                        prefetch(row + 16 * width + i)
                        store(mixed + i, load(mixed + i, LANES) + weight * load(row + i, width - i), LANES)
        target = out + ((b * queries + t) * heads + h) * width
        for i in range(0, width, LANES):
            store(target + i, load(mixed + i, LANES) / max(total(mass), 1e-30), width - i)


@kernel
def _place(thread: int, threads: int, sizes: Any, tensors: Any, strides: Any, slot: Any) -> None:
    """Copy heads into a ring of `size` slots, turning their first 2 · `half` dimensions by RoPE."""
    batch, heads, tokens, width, half, size = sizes
    source, cos, sin, target = tensors
    source_strides, angle_strides, target_strides = strides
    past = slot[0] if slot else 0
    start, stop = share(batch * heads * tokens, thread, threads)
    for task in range(start, stop):
        b, h, t = task // (heads * tokens), task // tokens % heads, task % tokens
        old = source + b * source_strides[0] + h * source_strides[1] + t * source_strides[2]
        new = target + b * target_strides[0] + h * target_strides[1] + (past + t) % size * target_strides[2]
        angles = b * angle_strides[0] + t * angle_strides[2]
        for i in range(0, half, LANES):
            first, second = load(old + i, half - i), load(old + half + i, half - i)
            c, s = load(cos + angles + i, half - i), load(sin + angles + i, half - i)
            store(new + i, first * c - second * s, half - i)
            store(new + half + i, second * c + first * s, half - i)
        for i in range(2 * half, width, LANES):
            store(new + i, load(old + i, width - i), width - i)


def _strides(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The first three strides of a tensor that broadcasts to `shape`. Expanding checks that it does."""
    return tensor.expand(shape).stride()[:3] if tensor.numel() else (0, 0, 0)


def attend(
    query: Tensor, key: Tensor, value: Tensor, added: Tensor | None, scale: float, slot: Tensor | None = None
) -> Tensor | None:
    """[batch, queries, heads, head_dim], or None to decline. It is causal, unless a float32 mask is `added` instead.

    The queries are the last of the keys. In a ring they start at `slot`, and what lies beyond them is not read.
    """
    batch, heads, queries, width = query.shape
    size = key.shape[2]
    fits = query.dtype in FLOAT_DTYPES and query.stride(3) == 1 and width <= MAX_HEAD_DIM and heads % key.shape[1] == 0
    if not fits or queries > MAX_QUERIES or (added is None and queries > size):
        return None
    for cached in (key, value):
        if cached.shape != (batch, key.shape[1], size, width) or cached.stride()[2:] != (width, 1):
            return None
        if cached.dtype != query.dtype or not cached.is_cpu:
            return None
    added = NOTHING[torch.float32] if added is None else added.expand(*added.shape[:-1], size).contiguous()
    out = query.new_empty(batch, queries, heads, width)
    sizes = (batch, heads, heads // key.shape[1], queries, size)
    strides = (query.stride()[:3], key.stride()[:2], value.stride()[:2], _strides(added, (batch, heads, queries, size)))
    slot = NOTHING[torch.int64] if slot is None else slot
    _attend(_KEY_TILE, _Head(width), sizes, (query, key, value, added, out), strides, slot, float(scale))
    return out


def _place_heads(source: Tensor, rotation: tuple[Tensor, Tensor] | None, target: Tensor, slot: Tensor) -> Tensor:
    cos, sin = (NOTHING[torch.float32],) * 2 if rotation is None else rotation
    batch, heads, tokens, width = source.shape
    half = cos.shape[-1]
    assert target.shape[:2] == (batch, heads) and 2 * half <= width == target.shape[3] and cos.shape == sin.shape
    source, cos, sin = source if source.stride(3) == 1 else source.contiguous(), cos.contiguous(), sin.contiguous()
    strides = (source.stride()[:3], _strides(cos, (batch, 1, tokens, half)), target.stride()[:3])
    _place((batch, heads, tokens, width, half, target.shape[2]), (source, cos, sin, target), strides, slot)
    return target


def rotate(heads: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    """`Rotation.apply` for [batch, heads, tokens, head_dim]."""
    return _place_heads(heads, rotation, heads.new_empty(heads.shape), NOTHING[torch.int64])


def store_and_attend(
    cache: RingCache,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    added: Tensor | None,
    rotation: tuple[Tensor, Tensor] | None,
    scale: float,
) -> Tensor:
    """Rotate the new queries and keys, store keys and values in their rings from the cache's slot on, and attend."""
    keys, values, slot = cache.layers[layer].keys, cache.layers[layer].values, cache.slot
    _place_heads(key, rotation, keys, slot)
    _place_heads(value, None, values, slot)
    output = attend(query if rotation is None else rotate(query, rotation), keys, values, added, scale, slot)
    assert output is not None
    return output
