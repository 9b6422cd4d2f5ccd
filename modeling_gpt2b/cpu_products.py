"""CPU kernels that multiply rows by a weight matrix as it is stored. Each thread streams its own range of outputs."""

from typing import Any

from .cpu_pointwise import finish, norm_statistics, normalized
from .cpu_runtime import helper, kernel, share
from .cpu_tiles import GROUP_WORDS, STRIP, dense_tile, integer_tile, write_group
from .cpu_vectors import LANES, fields, scratch, store

MAX_DENSE_ROWS = 16
_SUMS = MAX_DENSE_ROWS * STRIP


@helper
def own_outputs(outputs: int, unit: int, thread: int, threads: int) -> tuple[int, int]:
    start, stop = share((outputs + unit - 1) // unit, thread, threads)
    return start * unit, min(stop * unit, outputs)


@kernel
def dense_product(thread: int, threads: int, tile: Any, x: Any, weight: Any, sizes: Any, ending: Any) -> None:
    """`finish(x @ weight.T)` for up to MAX_DENSE_ROWS rows."""
    tile_rows, tile_outputs, _ = fields(tile)
    rows, width, outputs = sizes
    sums = scratch(_SUMS)
    start, stop = own_outputs(outputs, tile_outputs, thread, threads)
    for strip in range(start, stop, STRIP):
        count = min(STRIP, stop - strip)
        for column in range(0, count, tile_outputs):
            weights = weight + (strip + column) * width
            for row in range(0, rows, tile_rows):
                target = sums + row * STRIP + column
                dense_tile(tile, x + row * width, rows - row, weights, count - column, width, target)
        for row in range(rows):
            finish(sums + row * STRIP, count, strip, row * outputs + strip, ending)


@kernel
def quantize_rows(thread: int, threads: int, tile: Any, x: Any, rows: int, width: int, norm: Any, out: Any) -> None:
    """Normalize rows and round them to int8, as [tiles, groups, rows, GROUP_WORDS]. The last row fills its tile."""
    tile_rows, _, bits = fields(tile)
    groups = (width + 31) // 32
    values = scratch(32)
    start, stop = share((rows + tile_rows - 1) // tile_rows * tile_rows, thread, threads)
    for row in range(start, stop):
        source = x + min(row, rows - 1) * width
        target = out + (row // tile_rows * groups * tile_rows + row % tile_rows) * GROUP_WORDS
        statistics = norm_statistics(source, width, norm)
        for group in range(groups):
            for i in range(32 * group, 32 * group + 32, LANES):
                store(values + (i - 32 * group), normalized(source, i, width - i, norm, statistics), LANES)
            write_group(target + group * tile_rows * GROUP_WORDS, values, bits)


@kernel
def integer_product(
    thread: int, threads: int, tile: Any, x: Any, weight: Any, scales: Any, sizes: Any, ending: Any
) -> None:
    """`finish(x @ weight.T)` for any number of rows from `quantize_rows`."""
    tile_rows, tile_outputs, bits = fields(tile)
    rows, width, outputs = sizes
    groups = (width + 31) // 32
    sums = scratch(_SUMS)
    start, stop = own_outputs(outputs, tile_outputs, thread, threads)
    for column in range(start, stop, tile_outputs):
        count = min(tile_outputs, stop - column)
        for first in range(0, rows, tile_rows):
            inputs = x + first * groups * GROUP_WORDS
            integer_tile(tile, inputs, weight + column * groups * bits, scales + column * groups, count, groups, sums)
            for row in range(first, min(first + tile_rows, rows)):
                finish(sums + (row - first) * STRIP, count, column, row * outputs + column, ending)
