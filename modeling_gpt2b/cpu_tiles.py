"""The innermost loops of the matrix products: a few rows against a few outputs, with every sum held in a register.

Python unrolls them while Numba compiles, so one definition serves every vector width, dtype and tile shape.
"""

from typing import Any, NamedTuple

from .cpu_vectors import (
    ARM,
    FEATURES,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    REGISTERS,
    call,
    constant,
    read,
    repeat,
    widen,
    write,
)

try:
    from llvmlite import binding, ir
    from numba.core import cgutils, types
    from numba.extending import intrinsic
except ImportError as error:
    raise ImportError("The CPU kernels need Numba: pip install numba") from error

AMD = "sse4a" in FEATURES
PAIRED_BFLOAT16 = LANES == 16 and "avx512bf16" in FEATURES
# A tile writes into rows of sums this far apart. Every tile's number of outputs divides it.
STRIP = 96
# A group of 32 quantized activations is 8 words of codes, its scale, and what the weights' offset adds to its sum.
GROUP_WORDS = 10
_WORDS, _BYTES, _HALVES = ir.VectorType(I32, LANES), ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_LINES_AHEAD = 96
# Integer weights are read once. AMD's CPUs gain from being told so; Intel's would drop the lines before they are used.
_LOCALITY = 0 if AMD else 2


class Tile(NamedTuple):
    rows: int
    outputs: int
    bits: int = 0


class _Bfloat16(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat16(), 2 * LANES)


def _at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])


def _at_most(builder: Any, value: int, limit: Any) -> Any:
    return call(builder, "llvm.smin", I64, I64(value), limit)


def _prefetch(builder: Any, address: Any, locality: int = 3, writes: int = 0) -> None:
    call(
        builder,
        "llvm.prefetch",
        ir.VoidType(),
        builder.bitcast(address, I8.as_pointer()),
        I32(writes),
        I32(locality),
        I32(1),
    )


def _lanes(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _totals(builder: Any, vectors: list[Any], run: int) -> Any:
    """One vector of the totals of each `run` of lanes, by adding neighbouring lanes of two vectors at a time."""
    for _ in range(run.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [builder.fadd(*(_lanes(builder, a, b, range(odd, 2 * LANES, 2)) for odd in (0, 1))) for a, b in pairs]
    return vectors[0]


def _row_starts(builder: Any, first: Any, count: int, left: Any, width: Any) -> list[Any]:
    """The starts of `count` rows. Past the rows that are `left`, the last one stands in."""
    last = builder.sub(left, I64(1))
    return [_at(builder, first, builder.mul(_at_most(builder, row, last), width)) for row in range(count)]


def _multiply_add(builder: Any, slot: Any, x: Any, y: Any) -> None:
    name = "llvm.fma" if x.type == FLOATS else "llvm.x86.avx512bf16.dpbf16ps.512"
    operands = (x, y, builder.load(slot)) if x.type == FLOATS else (builder.load(slot), x, y)
    builder.store(call(builder, name, FLOATS, *operands), slot)


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    """Start to fetch memory. The address need not be valid."""
    return types.none(pointer), lambda context, builder, _, values: _prefetch(builder, *values)


@intrinsic
def prefetch_to_write(typing: Any, pointer: Any) -> Any:
    """The same, and take the memory over from any other core's cache."""
    return types.none(pointer), lambda context, builder, _, values: _prefetch(builder, values[0], writes=1)


@intrinsic
def dense_tile(typing: Any, tile: Any, x: Any, weight: Any, sizes: Any, walk: Any, sums: Any) -> Any:
    """sums[r, o] = x[r] · weight[o], for `sizes` (rows left, outputs left, width).

    `walk` is (stride between the tile's outputs, how far ahead to prefetch). A tile with more sums than there are
    registers keeps two rows in each, and so reads the rows half as often for each weight.
    """
    shape = tile.value
    paired = PAIRED_BFLOAT16 and x.stored == weight.stored == "bfloat16"
    sharing = 2 if shape.rows * shape.outputs > REGISTERS else 1
    step = (2 * LANES if paired else LANES) // sharing

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        rows, outputs, width = cgutils.unpack_tuple(builder, values[3])
        stride, ahead = cgutils.unpack_tuple(builder, values[4])

        def operand(starts: list[Any], pointer: Any, offset: Any, mask: Any) -> Any:
            kind, addresses = ir.VectorType(pointer.element, step), [_at(builder, start, offset) for start in starts]
            if mask is None:
                parts = [read(builder, address, kind) for address in addresses]
            else:
                parts = [call(builder, "llvm.masked.load", kind, at, I32(1), mask, kind(None)) for at in addresses]
            value = _lanes(builder, parts[0], parts[-1], range(step * sharing))
            return builder.bitcast(value, _BFLOATS) if paired else widen(builder, value, pointer.stored)

        def accumulate(offset: Any, mask: Any = None) -> None:
            inputs = [operand(x_rows[row : row + sharing], x, offset, mask) for row in range(0, shape.rows, sharing)]
            for output, start in enumerate(weight_rows):
                weights = operand([start], weight, offset, mask)
                for value, slots in zip(inputs, partial, strict=True):
                    _multiply_add(builder, slots[output], value, weights)

        x_rows = _row_starts(builder, values[1], shape.rows, rows, width)
        weight_rows = _row_starts(builder, values[2], shape.outputs, outputs, stride)
        partial = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in weight_rows] for _ in x_rows[::sharing]]
        whole = builder.and_(width, I64(-step))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(step)) as (offset, _):
            for start in weight_rows:
                _prefetch(builder, _at(builder, start, builder.add(offset, ahead)))
            accumulate(offset)
        with builder.if_then(builder.icmp_signed("<", whole, width), likely=False):
            left = repeat(builder, builder.trunc(builder.sub(width, whole), I16), step)
            accumulate(whole, builder.icmp_signed("<", ir.VectorType(I16, step)(list(range(step))), left))
        together = LANES // (shape.outputs * sharing)
        for first in range(0, len(partial), together):
            batch = partial[first : first + together]
            totals = _totals(builder, [builder.load(slot) for slots in batch for slot in slots], LANES // sharing)
            for row in range(len(batch) * sharing):
                lane = row // sharing * sharing * shape.outputs + row % sharing
                part = _lanes(builder, totals, totals, range(lane, lane + sharing * shape.outputs, sharing))
                write(builder, part, _at(builder, values[5], (first * sharing + row) * STRIP))

    return types.none(tile, x, weight, types.UniTuple(types.int64, 3), types.UniTuple(types.int64, 2), sums), emit


@intrinsic
def panel_tile(typing: Any, tile: Any, x: Any, weight: Any, sizes: Any, ahead: Any, sums: Any) -> Any:
    """sums[o, r] += weight[o, :depth] · x[:, r], for transposed rows [depth, tile.rows].

    `sizes` is (outputs left, depth, words in a row of weights), and `ahead` is a row to prefetch. With 16 `bits`,
    each word of both operands holds a pair of bfloat16.
    """
    shape = tile.value
    kind = _BFLOATS if shape.bits == 16 else FLOATS

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        _, x, weight, sizes, ahead, sums = values
        outputs, depth, width = cgutils.unpack_tuple(builder, sizes)
        rows = range(0, shape.rows, LANES)
        starts = _row_starts(builder, weight, shape.outputs, outputs, width)
        totals = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in rows] for _ in starts]
        with cgutils.for_range(builder, depth) as loop:
            _prefetch(builder, _at(builder, ahead, loop.index), locality=2)
            line = _at(builder, x, builder.mul(loop.index, I64(shape.rows)))
            inputs = [builder.bitcast(read(builder, _at(builder, line, row), FLOATS), kind) for row in rows]
            for start, slots in zip(starts, totals, strict=True):
                factor = builder.bitcast(repeat(builder, builder.load(_at(builder, start, loop.index))), kind)
                for value, slot in zip(inputs, slots, strict=True):
                    _multiply_add(builder, slot, factor, value)
        for output, slots in enumerate(totals):
            for row, slot in zip(rows, slots, strict=True):
                target = _at(builder, sums, output * shape.rows + row)
                write(builder, builder.fadd(builder.load(slot), read(builder, target, FLOATS)), target)

    return types.none(tile, x, weight, types.UniTuple(types.int64, 3), ahead, sums), emit


def _quad(builder: Any, words: Any, bits: int, index: int) -> Any:
    """Four codes for each lane, one to a byte, as `quantization_formats.py` lays them out."""

    def field(word: int, shift: int, mask: int) -> Any:
        value = builder.lshr(read(builder, _at(builder, words, 16 * word), _WORDS), constant(_WORDS, shift))
        return builder.and_(value, constant(_WORDS, mask * 0x01010101))

    if bits != 6:
        return field(index * bits // 8, index * bits % 8, 2**bits - 1)
    first, place = 3 * (index // 4), index % 4
    if place < 3:
        return field(first + place, 0, 63)
    return builder.or_(builder.or_(field(first, 6, 3), field(first + 1, 4, 12)), field(first + 2, 2, 48))


def _add_signed_quad_products(builder: Any, sums: Any, codes: Any, inputs: Any) -> Any:
    if "dotprod" in FEATURES:
        # As assembly, since LLVM aborts on its intrinsic unless it has detected the feature itself.
        binding.initialize_native_asmparser()
        kind = ir.FunctionType(_WORDS, [_WORDS, _BYTES, _BYTES])
        instruction = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"
        return builder.asm(kind, instruction, "=w,0,w,w", [sums, codes, inputs], side_effect=False)
    products = builder.mul(*(builder.sext(part, ir.VectorType(I16, 4 * LANES)) for part in (codes, inputs)))
    halves = (_lanes(builder, products, products, range(first, first + 8)) for first in (0, 8))
    pairs = [call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", _WORDS, half) for half in halves]
    return builder.add(sums, call(builder, "llvm.aarch64.neon.addp.v4i32", _WORDS, *pairs))


def _add_quad_products(builder: Any, sums: Any, codes: Any, inputs: Any, bits: int) -> Any:
    """To each lane, add the products of four unsigned codes and four signed inputs."""
    codes, inputs = builder.bitcast(codes, _BYTES), builder.bitcast(inputs, _BYTES)
    if ARM:  # Its instruction is signed on both sides, so here the offset comes off the codes.
        signed = builder.sub(codes, constant(_BYTES, 2 ** (bits - 1)))
        return _add_signed_quad_products(builder, sums, signed, inputs)
    if ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES:
        if binding.llvm_version_info < (22,):  # which declares the bytes as words
            codes, inputs = builder.bitcast(codes, _WORDS), builder.bitcast(inputs, _WORDS)
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", _WORDS, sums, codes, inputs)
    pairs, quads = (
        ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
        if LANES == 16
        else ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
    )
    # A pair's sum saturates at 16 bits, so the top bit of 8-bit codes goes separately.
    for mask in (127, 128) if bits == 8 else (255,):
        paired = call(builder, pairs, _HALVES, builder.and_(codes, constant(_BYTES, mask)), inputs)
        sums = builder.add(sums, call(builder, quads, _WORDS, paired, constant(_HALVES, 1)))
    return sums


@intrinsic
def integer_tile(typing: Any, tile: Any, x: Any, weight: Any, scales: Any, outputs: Any, groups: Any, sums: Any) -> Any:
    """sums[r, o] = x[r] · weight[o], for quantized rows [groups, rows, GROUP_WORDS] and panels of integer weights."""
    shape = tile.value

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        _, x, weight, scales, outputs, groups, sums = values
        last_panel = builder.sdiv(builder.sub(outputs, I64(1)), I64(16))
        columns = range(0, shape.outputs, LANES)
        panels = [builder.mul(_at_most(builder, column // 16, last_panel), groups) for column in columns]
        totals = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in columns] for _ in range(shape.rows)]
        with cgutils.for_range(builder, groups) as loop:

            def group_in(tensor: Any, size: int) -> list[Any]:
                starts = [_at(builder, tensor, builder.mul(builder.add(p, loop.index), I64(size))) for p in panels]
                return [_at(builder, start, column % 16) for start, column in zip(starts, columns, strict=True)]

            def x_word(row: int, word: int) -> Any:
                return repeat(builder, builder.load(_at(builder, inputs, row * GROUP_WORDS + word)))

            inputs = _at(builder, x, builder.mul(loop.index, I64(shape.rows * GROUP_WORDS)))
            words = group_in(weight, 16 * shape.bits)
            for start in words[:: 16 // LANES]:
                for line in range(shape.bits):
                    _prefetch(builder, _at(builder, start, 16 * (line + _LINES_AHEAD)), _LOCALITY)
            exact = [[_WORDS(None) if ARM else x_word(row, 9)] * len(columns) for row in range(shape.rows)]
            for quad in range(8):
                codes = [_quad(builder, start, shape.bits, quad) for start in words]
                for row in range(shape.rows):
                    four = x_word(row, quad)
                    exact[row] = [
                        _add_quad_products(builder, s, c, four, shape.bits)
                        for s, c in zip(exact[row], codes, strict=True)
                    ]
            steps = [
                widen(builder, read(builder, s, ir.VectorType(I16, LANES)), "float16") for s in group_in(scales, 16)
            ]
            for row in range(shape.rows):
                x_step = builder.bitcast(x_word(row, 8), FLOATS)
                for value, step, slot in zip(exact[row], steps, totals[row], strict=True):
                    scaled = builder.fmul(builder.sitofp(value, FLOATS), step)
                    builder.store(call(builder, "llvm.fma", FLOATS, scaled, x_step, builder.load(slot)), slot)
        for row in range(shape.rows):
            for column, slot in zip(columns, totals[row], strict=True):
                write(builder, builder.load(slot), _at(builder, sums, row * STRIP + column))

    return types.none(tile, x, weight, scales, types.int64, types.int64, sums), emit


@intrinsic
def write_group(typing: Any, target: Any, values: Any, bits: Any) -> Any:
    """Quantize 32 float32 values into the GROUP_WORDS words that `integer_tile` reads."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        target, source, bits = arguments
        floats, words = ir.VectorType(FLOATS.element, 32), ir.VectorType(I32, 32)
        values = read(builder, source, floats)
        # Magnitudes order as their bits do, with NaN on top, so a NaN reaches the scale and then the output.
        magnitudes = builder.and_(builder.bitcast(values, words), constant(words, 0x7FFFFFFF))
        top = call(builder, "llvm.smax", I32, call(builder, "llvm.vector.reduce.smax", I32, magnitudes), I32(1 << 27))
        scale = builder.fmul(builder.bitcast(top, floats.element), floats.element(1 / 127))
        scaled = builder.fmul(values, repeat(builder, builder.fdiv(floats.element(1), scale), 32))
        # Adding 1.5 · 2^23 leaves the nearest integer in the lowest bits.
        codes = builder.bitcast(builder.fadd(scaled, constant(floats, 1.5 * 2**23)), words)
        codes = builder.sub(codes, constant(words, 0x4B400000))
        offset = builder.shl(call(builder, "llvm.vector.reduce.add", I32, codes), builder.sub(bits, I32(1)))
        write(builder, builder.trunc(codes, ir.VectorType(I8, 32)), target)
        write(builder, scale, _at(builder, target, 8))
        write(builder, builder.neg(offset), _at(builder, target, 9))

    return types.none(target, values, types.int32), emit
