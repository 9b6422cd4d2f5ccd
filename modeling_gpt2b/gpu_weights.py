"""Reads a tile of a weight matrix inside a Triton kernel, in any of the formats of `quantization_formats.py`."""

from .gpu_runtime import tl, triton


@triton.jit
def load_tile(
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[outputs, COLUMNS] from input `start` on, and zero past WIDTH. BITS is 0 for floats, whose scale is left out."""
    if BITS == 0:
        columns = start + tl.arange(0, COLUMNS)
        where = weight + outputs[:, None].to(tl.int64) * WIDTH + columns[None, :]
        tile = tl.load(where, mask=columns[None, :] < WIDTH, other=0.0, eviction_policy="evict_first")
    else:
        GROUPS: tl.constexpr = (WIDTH + 31) // 32
        panel, place, first = outputs[:, None].to(tl.int64) // 16 * GROUPS, outputs[:, None] % 16, start // 32
        quads = _load_quads(weight + panel * (BITS * 16) + place, first, GROUPS, BITS, COLUMNS // 32)
        codes = _in_turn(quads & 255, (quads >> 8) & 255, (quads >> 16) & 255, (quads >> 24) & 255)
        # Setting the exponent of 2^23 turns a small integer into a float faster than converting it does.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + (1 << (BITS - 1)))
        groups = first + tl.arange(0, COLUMNS // 32)[None, :]
        steps = tl.load(scales + (panel + groups) * 16 + place, mask=groups < GROUPS, other=0.0).to(tl.float32)
        scaled = tl.reshape(values, (outputs.shape[0], COLUMNS // 32, 32)) * steps[:, :, None]
        tile = tl.reshape(scaled, (outputs.shape[0], COLUMNS))
    return tile


@triton.jit
def _load_quads(
    words: tl.tensor, first: tl.tensor, GROUPS: tl.constexpr, BITS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """COUNT groups, as words that each hold four consecutive codes in their four bytes."""
    if BITS == 6:
        index = first * 6 + 3 * tl.arange(0, COUNT * 2)[None, :]
        a = tl.load(words + index * 16, mask=index < GROUPS * 6, other=0)
        b = tl.load(words + index * 16 + 16, mask=index < GROUPS * 6, other=0)
        c = tl.load(words + index * 16 + 32, mask=index < GROUPS * 6, other=0)
        fourth = ((a >> 6) & 0x03030303) | ((b >> 4) & 0x0C0C0C0C) | ((c >> 2) & 0x30303030)
        quads = _in_turn(a & 0x3F3F3F3F, b & 0x3F3F3F3F, c & 0x3F3F3F3F, fourth)
    else:
        index = first * BITS + tl.arange(0, COUNT * BITS)[None, :]
        quads = tl.load(words + index * 16, mask=index < GROUPS * BITS, other=0)
        if BITS == 4:
            quads = tl.interleave(quads & 0x0F0F0F0F, (quads >> 4) & 0x0F0F0F0F)
    return quads


@triton.jit
def _in_turn(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
