"""The dense CPU product for many rows. It transposes the rows into panels, so the weights need no copy."""

from typing import Any

import torch
from torch import Tensor

from .cpu_matmul import PANEL, pack
from .cpu_pointwise import finish
from .cpu_products import own_outputs
from .cpu_runtime import kernel, share, thread_count
from .cpu_tiles import Tile, panel_tile, prefetch, prefetch_to_write
from .cpu_vectors import LANES, REGISTERS, fields, load, scratch, splat, store

_SQUARE = PANEL * PANEL
_DEPTH = 1280  # so much of a panel stays in the second-level cache


@kernel
def _transpose_rows(thread: int, threads: int, x: Any, rows: int, depth: int, panels: Any) -> None:
    start, stop = share((rows + PANEL - 1) // PANEL, thread, threads)
    for first in range(start * PANEL, stop * PANEL, PANEL):
        pack(panels + first * depth, x + first * depth, depth, 1, min(PANEL, rows - first), depth)


@kernel
def _product(thread: int, threads: int, tile: Any, x: Any, weights: Any, sizes: Any, ending: Any) -> None:
    """The weights come as 32-bit `words`, or else a strip of the `narrow` ones at a time is widened into `spare`."""
    _, tile_outputs, _ = fields(tile)
    rows, depth, outputs = sizes
    words, narrow, spare = weights
    residual, out = ending[4], ending[5]
    sums, turned = scratch(_SQUARE), scratch(_SQUARE)
    start, stop = own_outputs(outputs, tile_outputs, thread, threads)
    for column in range(start, stop, PANEL):
        count = min(PANEL, stop - column)
        strip = words + column * depth if words else spare + thread * PANEL * depth
        for i in range(0, 0 if words else count * depth, LANES):
            store(strip + i, load(narrow + column * depth + i, count * depth - i), count * depth - i)
        for first in range(0, rows, PANEL):
            # The results go to scattered lines, which are fetched while the sums are formed.
            for row in range(first, min(first + PANEL, rows)):
                for i in (0, count // 2, count - 1):
                    prefetch_to_write(out + row * outputs + column + i)
                    if residual:
                        prefetch(residual + row * outputs + column + i)
            for i in range(0, _SQUARE, LANES):
                store(sums + i, splat(0), LANES)
            for k in range(0, depth, _DEPTH):
                for output in range(0, count, tile_outputs):
                    # Each tile prefetches one row of the next strip.
                    fetched = (first + output) // tile_outputs
                    ahead = strip + k + ((PANEL + fetched) * depth if words and fetched < PANEL else 0)
                    part = (count - output, min(_DEPTH, depth - k), depth)
                    inputs = x + first * depth + k * PANEL
                    panel_tile(tile, inputs, strip + output * depth + k, part, ahead, sums + output * PANEL)
            pack(turned, sums, PANEL, 1, count, PANEL)
            for row in range(first, min(first + PANEL, rows)):
                finish(turned + (row - first) * PANEL, count, column, row * outputs + column, ending)


def as_panels(x: Tensor) -> Tensor:
    """Contiguous rows of float32, or of pairs of bfloat16, as [panels, words, PANEL]."""
    words = x.view(-1, x.shape[-1]).view(torch.float32)
    panels = words.new_empty(-(-len(words) // PANEL), words.shape[1], PANEL)
    _transpose_rows(words, *words.shape, panels)
    return panels


def panel_product(panels: Tensor, rows: int, weight: Tensor, ending: tuple[Any, ...]) -> None:
    """`finish(x @ weight.T)`."""
    depth, nothing = panels.shape[1], panels.new_empty(0)
    paired, threads = depth < weight.shape[1], thread_count()
    if paired or weight.dtype == torch.float32:
        weights = (weight.detach().view(torch.float32), nothing, nothing)
    else:
        weights = (nothing, weight, panels.new_empty(threads, PANEL, depth))
    tile = Tile(PANEL, REGISTERS // 4, 16 if paired else 0)
    _product(tile, panels, weights, (rows, depth, len(weight)), ending, threads=threads)
