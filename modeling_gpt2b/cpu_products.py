"""CPU kernels that multiply rows by a weight matrix as it is stored. Each thread streams its own range of outputs."""

from typing import Any

from .cpu_pointwise import finish, norm_statistics, normalized
from .cpu_runtime import helper, kernel, share
from .cpu_tiles import GROUP_WORDS, STRIP, dense_tile, integer_tile, write_group
from .cpu_vectors import LANES, fields, scratch, store

MAX_DENSE_ROWS = 16
_SUMS = MAX_DENSE_ROWS * STRIP
_BLOCK = 16  # outputs of each run that are finished together
_AHEAD = 512  # weights prefetched in each run


@helper
def own_outputs(outputs: int, unit: int, thread: int, threads: int) -> tuple[int, int]:
    start, stop = share((outputs + unit - 1) // unit, thread, threads)
    return start * unit, min(stop * unit, outputs)


@kernel
def dense_product(thread: int, threads: int, tile: Any, x: Any, weight: Any, sizes: Any, ending: Any) -> None:
    """`finish(x @ weight.T)` for up to MAX_DENSE_ROWS rows."""
    tile_rows, tile_outputs, _ = fields(tile)
    rows, width, outputs = sizes
    latest, sums = scratch(_SUMS), scratch(_SUMS)
    start, stop = own_outputs(outputs, tile_outputs, thread, threads)
    # A tile's outputs lie far apart, so that each reads its own long run of memory from start to end.
    run = (stop - start + tile_outputs - 1) // tile_outputs
    for first in range(start, start + run, _BLOCK):
        count = min(_BLOCK, start + run - first)
        for i in range(count):
            weights, left = weight + (first + i) * width, (stop - first - i + run - 1) // run
            for row in range(0, rows, tile_rows):
                part = (rows - row, left, width)
                dense_tile(tile, x + row * width, weights, part, (run * width, _AHEAD), latest + row * STRIP)
            for row in range(rows):
                for output in range(tile_outputs):
                    sums[row * STRIP + output * _BLOCK + i] = latest[row * STRIP + output]
        for row in range(rows):
            for output in range(tile_outputs):
                column, done = first + output * run, sums + row * STRIP + output * _BLOCK
                finish(done, min(count, stop - column), column, row * outputs + column, ending)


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
