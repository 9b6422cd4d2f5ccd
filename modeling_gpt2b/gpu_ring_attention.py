"""One token's attention as one Triton kernel: rotate, store the new key and value in the ring, and attend over it.

A small batch has too few heads to fill a GPU, so several programs share a head's keys and the last to finish joins
their results.
"""

import torch
from torch import Tensor

from .cache import RingCache
from .gpu_runtime import on, overlaps, tl, triton, wait_for_inputs
from .positions import Rotation


def choose_split(heads: int) -> tuple[int, int, int]:
    """Programs to a head, keys to a pass, and warps, for this many heads in the batch."""
    return max(1, min(8, triton.next_power_of_2(256 // heads + 1) // 2)), 32, 4


@triton.jit
def _load_head(
    head: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    row: tl.tensor,
    dims: tl.tensor,
    HEAD: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    values = tl.load(head + dims, mask=dims < HEAD, other=0.0)
    if HALF > 0:
        turns, angle = dims < 2 * HALF, row * HALF + dims % HALF
        partners = tl.load(head + (dims + HALF) % (2 * HALF), mask=turns, other=0.0).to(tl.float32)
        sines = tl.load(sin + angle, mask=turns, other=0.0) * tl.where(dims < HALF, -1.0, 1.0)
        values = (values * tl.load(cos + angle, mask=turns, other=1.0) + partners * sines).to(values.dtype)
    return values


@triton.jit(do_not_specialize=["size"])
def _store_and_attend(
    inputs: tl.tuple,
    row_strides: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    slot: tl.tensor,
    added: tl.tensor,
    added_strides: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    scale: tl.float32,
    size: tl.int32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    HALF: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    job, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, head = job // HEADS, job % HEADS
    dims = tl.arange(0, triton.next_power_of_2(HEAD))
    ring = job // GROUP * size * HEAD + dims
    past = tl.load(slot).to(tl.int32)
    held, here = tl.minimum(past, size), past % size

    # The new token is taken from registers, so no program reads the place that one of them writes.
    index = split * BLOCK + tl.arange(0, BLOCK)
    wanted = ((index < held) & (index != here))[:, None] & (dims < HEAD)[None, :]
    key_tile = tl.load(keys + ring[None, :] + index[:, None] * HEAD, mask=wanted, other=0.0)
    value_tile = tl.load(values + ring[None, :] + index[:, None] * HEAD, mask=wanted, other=0.0)
    wait_for_inputs(OVERLAP)
    query = _load_head(inputs[0] + row * row_strides[0] + head * HEAD, cos, sin, row, dims, HEAD, HALF)
    key = _load_head(inputs[1] + row * row_strides[1] + head // GROUP * HEAD, cos, sin, row, dims, HEAD, HALF)
    value = _load_head(inputs[2] + row * row_strides[2] + head // GROUP * HEAD, cos, sin, row, dims, HEAD, 0)
    if split + head % GROUP == 0:
        tl.store(keys + ring + here * HEAD, key, mask=dims < HEAD)
        tl.store(values + ring + here * HEAD, value, mask=dims < HEAD)

    query = query.to(tl.float32) * scale
    peak = tl.sum(query * key)
    if added is not None:
        added += row * added_strides[0] + head * added_strides[1]
        peak += tl.load(added + here)
    total = tl.where(split == 0, 1.0, 0.0)
    mixed = value.to(tl.float32) * total
    start = split * BLOCK
    while start < held:
        start += SPLITS * BLOCK
        later = index + SPLITS * BLOCK
        wanted = ((later < held) & (later != here))[:, None] & (dims < HEAD)[None, :]
        next_keys = tl.load(keys + ring[None, :] + later[:, None] * HEAD, mask=wanted, other=0.0)
        next_values = tl.load(values + ring[None, :] + later[:, None] * HEAD, mask=wanted, other=0.0)
        scores = tl.sum(key_tile.to(tl.float32) * query[None, :], axis=1)
        if added is not None:
            scores += tl.load(added + index, mask=index < held, other=0.0)
        scores = tl.where((index < held) & (index != here), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores))
        shares, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        total = total * fade + tl.sum(shares)
        mixed = mixed * fade + tl.sum(shares[:, None] * value_tile.to(tl.float32), axis=0)
        peak, index, key_tile, value_tile = higher, later, next_keys, next_values

    if SPLITS == 1:
        tl.store(out + job * HEAD + dims, mixed / total, mask=dims < HEAD)
    else:
        mine = partials + (job * SPLITS + split) * (HEAD + 2)
        tl.store(mine + dims, mixed, mask=dims < HEAD)
        tl.store(mine + HEAD, peak)
        tl.store(mine + HEAD + 1, total)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + job, 1, sem="acq_rel") == SPLITS - 1:
            parts = partials + (job * SPLITS + tl.arange(0, SPLITS)) * (HEAD + 2)
            peaks = tl.load(parts + HEAD, cache_modifier=".cg")
            totals = tl.load(parts + HEAD + 1, cache_modifier=".cg")
            mixes = tl.load(parts[:, None] + dims[None, :], mask=(dims < HEAD)[None, :], cache_modifier=".cg")
            weights = tl.exp(peaks - tl.max(peaks))
            joined = tl.sum(mixes * weights[:, None], axis=0) / tl.sum(totals * weights)
            tl.store(out + job * HEAD + dims, joined, mask=dims < HEAD)
            tl.store(arrivals + job, 0)


def store_and_attend(
    cache: RingCache,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    added: Tensor | None,
    rotation: Rotation | None,
    scale: float,
) -> Tensor:
    """`added` is the additive mask over the ring, [batch or 1, heads or 1, 1, size]."""
    (batch, heads, _, head_dim), ring = query.shape, cache.layers[layer]
    inputs = tuple(part if part[0].is_contiguous() else part.contiguous() for part in (query, key, value))
    added = None if added is None else added.contiguous().expand(batch, heads, 1, -1)
    cos, sin = (None, None) if rotation is None else (part.expand(batch, 1, 1, -1).contiguous() for part in rotation)
    splits, block, warps = choose_split(batch * heads)
    out = query.new_empty(batch, 1, heads, head_dim)
    if cache.counters is None:
        cache.counters = query.new_zeros(batch * heads, dtype=torch.int32)
    with on(query.device):
        _store_and_attend[(batch * heads, splits)](
            inputs,
            tuple(part.stride(0) for part in inputs),
            ring.keys,
            ring.values,
            cache.slot,
            added,
            (0, 0) if added is None else added.stride()[:2],
            cos,
            sin,
            out,
            query.new_empty(batch * heads, splits, head_dim + 2, dtype=torch.float32),
            cache.counters,
            scale,
            ring.get_max_length(),
            HEADS=heads,
            GROUP=heads // key.shape[1],
            HEAD=head_dim,
            HALF=0 if cos is None else cos.shape[-1],
            SPLITS=splits,
            BLOCK=block,
            OVERLAP=overlaps(query.device),
            num_warps=warps,
            num_stages=1,
            launch_pdl=overlaps(query.device),
        )
    return out
