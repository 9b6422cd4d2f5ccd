"""A float32 matrix product for operands in either orientation, and the pieces of it that attention shares.

Operands are copied, a block at a time, into panels: [count / PANEL, depth, PANEL], filled up with zeros.
"""

from typing import Any

from .cpu_runtime import helper, kernel, share
from .cpu_vectors import FLOATS, I32, I64, LANES, REGISTERS, call, load, read, repeat, scratch, splat, store, write

try:
    from llvmlite import ir
    from numba.core import cgutils, types
    from numba.extending import intrinsic
except ImportError as error:
    raise ImportError("The CPU kernels need Numba: pip install numba") from error

PANEL = 2 * LANES
_ROWS = REGISTERS // 4
_SQUARE = LANES * LANES
# A thread's block of the right operand stays in the second-level cache while the left operand streams past it.
_BLOCK_ROWS, _BLOCK_COLUMNS, _BLOCK_DEPTH = 64, 384, 384 if LANES == 16 else 192
WORKSPACE = (_BLOCK_ROWS + _BLOCK_COLUMNS) * _BLOCK_DEPTH + _BLOCK_ROWS * _BLOCK_COLUMNS


@intrinsic
def _tile(typing: Any, out: Any, left: Any, right: Any, depth: Any, adds: Any) -> Any:
    """_ROWS × PANEL sums, held in registers. `multiply` describes the arguments."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        (out, out_row), (left, left_row, left_step), (right, right_step) = (
            cgutils.unpack_tuple(builder, value) for value in values[:3]
        )

        def at(start: Any, index: Any, stride: Any, offset: int = 0) -> Any:
            return builder.gep(start, [builder.add(builder.mul(index, stride), I64(offset))])

        places = [(row, column) for row in range(_ROWS) for column in range(0, PANEL, LANES)]
        sums = {place: cgutils.alloca_once_value(builder, FLOATS(None)) for place in places}
        with builder.if_then(values[4]):
            for row, column in places:
                builder.store(read(builder, at(out, I64(row), out_row, column), FLOATS), sums[row, column])
        with cgutils.for_range(builder, values[3]) as loop:
            for (row, column), slot in sums.items():
                factor = repeat(builder, builder.load(at(at(left, loop.index, left_step), I64(row), left_row)))
                other = read(builder, at(right, loop.index, right_step, column), FLOATS)
                builder.store(call(builder, "llvm.fma", FLOATS, factor, other, builder.load(slot)), slot)
        for (row, column), slot in sums.items():
            write(builder, builder.load(slot), at(out, I64(row), out_row, column))

    return types.none(out, left, right, types.int64, types.boolean), emit


@helper
def multiply(out: Any, left: Any, right: Any, sizes: Any, adds: bool) -> None:
    """`out = left @ right`, or `+=`, in float32. Rows and columns are rounded up to whole tiles.

    `out` is (start, stride of a row), `left` is (start, stride of a row, stride in depth), `right` is (start, stride
    of a panel, stride in depth), and `sizes` is (rows, columns, depth).
    """
    rows, columns, depth = sizes
    for column in range(0, columns, PANEL):
        panel = (right[0] + column // PANEL * right[1], right[2])
        for row in range(0, rows, _ROWS):
            target = (out[0] + row * out[1] + column, out[1])
            _tile(target, (left[0] + row * left[1], left[1], left[2]), panel, depth, adds)


@intrinsic
def _transpose(typing: Any, square: Any) -> Any:
    """Transpose LANES × LANES values in place, by interleaving the upper rows with the lower ones again and again."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        places = [builder.gep(builder.bitcast(values[0], FLOATS.as_pointer()), [I64(row)]) for row in range(LANES)]
        rows, half = [builder.load(place, align=4) for place in places], LANES // 2
        orders = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
        for _ in range(LANES.bit_length() - 1):
            rows = [
                builder.shuffle_vector(upper, lower, ir.VectorType(I32, LANES)(order))
                for upper, lower in zip(rows[:half], rows[half:], strict=True)
                for order in orders
            ]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place, align=4)

    return types.none(square), emit


@helper
def whole_panels(count: int) -> int:
    return (count + PANEL - 1) // PANEL * PANEL


@helper
def pack(panels: Any, source: Any, stride: int, step: int, count: int, depth: int) -> None:
    """Make panels of `source[i * stride + k * step]` for i below `count` and k below `depth`. One stride is 1."""
    if step != 1:
        for k in range(depth):
            for i in range(0, whole_panels(count), LANES):
                target = panels + (i // PANEL * depth + k) * PANEL + i % PANEL
                store(target, load(source + k * step + i, count - i), LANES)
        return
    square = scratch(_SQUARE)
    for i in range(0, whole_panels(count), LANES):
        for k in range(0, depth, LANES):
            for row in range(LANES):
                value = load(source + (i + row) * stride + k, depth - k) if i + row < count else splat(0)
                store(square + row * LANES, value, LANES)
            _transpose(square)
            target = panels + (i // PANEL * depth + k) * PANEL + i % PANEL
            for row in range(min(LANES, depth - k)):
                store(target + row * PANEL, load(square + row * LANES, LANES), LANES)


@kernel
def matrix_product(
    thread: int, threads: int, out: Any, left: Any, right: Any, sizes: Any, adds: int, bias: Any, workspace: Any
) -> None:
    """`out = left @ right + bias`, or `+=`. An operand is (start, stride of its rows or columns, stride in depth)."""
    rows, columns, depth = sizes
    right_panels = workspace + thread * WORKSPACE
    left_panels = right_panels + _BLOCK_COLUMNS * _BLOCK_DEPTH
    sums = left_panels + _BLOCK_ROWS * _BLOCK_DEPTH
    # Threads share the blocks of the output, column by column.
    down, across = (rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS, (columns + _BLOCK_COLUMNS - 1) // _BLOCK_COLUMNS
    breadth = whole_panels((columns + across - 1) // across)
    start, stop = share(down * across, thread, threads)
    for strip in range(start // down, (stop + down - 1) // down):
        column = strip * breadth
        width = min(breadth, columns - column)
        for k in range(0, depth, _BLOCK_DEPTH):
            deep = min(_BLOCK_DEPTH, depth - k)
            pack(right_panels, right[0] + column * right[1] + k * right[2], right[1], right[2], width, deep)
            for block in range(max(start - strip * down, 0), min(stop - strip * down, down)):
                row = block * _BLOCK_ROWS
                height = min(_BLOCK_ROWS, rows - row)
                pack(left_panels, left[0] + row * left[1] + k * left[2], left[1], left[2], height, deep)
                for i in range(0, height, PANEL):
                    part, tile = (left_panels + i * deep, 1, PANEL), (min(PANEL, height - i), width, deep)
                    multiply((sums, _BLOCK_COLUMNS), part, (right_panels, deep * PANEL, PANEL), tile, False)
                    for r in range(tile[0]):
                        target = out + (row + i + r) * columns + column
                        for j in range(0, width, LANES):
                            value = load(sums + r * _BLOCK_COLUMNS + j, LANES)
                            if adds or k:
                                value += load(target + j, width - j)
                            if bias and not k:
                                value += load(bias + column + j, width - j)
                            store(target + j, value, width - j)
