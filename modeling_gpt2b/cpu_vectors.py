"""The vocabulary of the CPU kernels: pointers into tensors, and float32 vectors as wide as this CPU's registers.

Inside a kernel a tensor is a `Pointer`. `p[i]` reads and writes one element and `p + i` moves on. Floating-point
elements are float32 whatever they are stored as, so one kernel serves every dtype. `load` and `store` move a
`Vector`, which takes + - * / with vectors and numbers.

Importing this file raises ImportError where the kernels cannot run. Callers then use their PyTorch references.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

import torch

try:
    import numba
    from llvmlite import ir
    from numba.core import cgutils, codegen, types
    from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
except ImportError as error:
    raise ImportError("The CPU kernels need Numba: pip install numba") from error

# Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES mask features, for it and for the kernels alike.
_flags = codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))
ARM = platform.machine() in ("aarch64", "arm64")
if ARM and numba.config.CPU_FEATURES is None:  # LLVM reports neither of these on Linux, and nothing on Apple silicon.
    _found = torch.cpu.get_capabilities()
    FEATURES |= {feature for feature, name in (("dotprod", "dot"), ("bf16", "bf16")) if _found.get(name)}
if numba.config.DISABLE_JIT or not (ARM or {"avx2", "fma", "f16c"} <= FEATURES):
    raise ImportError("The CPU kernels need Numba's compiler switched on, and AVX2 or a 64-bit Arm CPU")
LANES = 4 if ARM else 16 if "avx512bw" in FEATURES else 8
REGISTERS = 16 if LANES == 8 else 32

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
_STORED_FLOATS = {"float32": F32, "bfloat16": I16, "float16": I16, "float8_e4m3fn": I8}
_STORED_INTEGERS = {"int64": I64, "int32": I32, "int16": I16, "int8": I8, "uint8": I8, "bool": I8}


class Pointer(types.Type):
    """Numba's type for the address of a tensor's element. `stored` is the name of the tensor's dtype."""

    def __init__(self, stored: str) -> None:
        self.stored = stored
        super().__init__(f"{__name__}.{stored}*")

    @property
    def element(self) -> Any:
        return (_STORED_FLOATS | _STORED_INTEGERS)[self.stored]

    @property
    def value(self) -> Any:
        return types.float32 if self.stored in _STORED_FLOATS else types.int64


class Vector(types.Type):
    """Numba's type for LANES float32 values."""


class Constant(types.Dummy):
    """Numba's type for a named tuple that is known when a kernel compiles, so that intrinsics can unroll by it."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.value = value
        super().__init__(f"{__name__}.{value}")


vector = Vector(f"{__name__}.vector")
register_model(Pointer)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.element.as_pointer()))
register_model(Constant)(models.OpaqueModel)
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call(builder: Any, name: str, returns: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    """Emit a call to an LLVM intrinsic. LLVM completes an overloaded name from the types."""
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    if not name.startswith(("llvm.x86", "llvm.aarch64")):
        name += "." + "".join(filter(str.isalnum, str(kind)))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, fastmath=flags)


def constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


def repeat(builder: Any, value: Any, count: int = LANES) -> Any:
    """Emit a vector with `value` in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def read(builder: Any, address: Any, kind: Any) -> Any:
    """Emit an unaligned load of a `kind`."""
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def write(builder: Any, value: Any, address: Any) -> None:
    """Emit an unaligned store."""
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def widen(builder: Any, value: Any, stored: str) -> Any:
    """Emit the float32 form of stored elements, one or a vector of them."""
    floats, words, halves = _like(value, F32), _like(value, I32), _like(value, I16)
    if stored == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(value, words), constant(words, 16)), floats)
    if stored == "float16":
        return builder.fpext(builder.bitcast(value, _like(value, ir.HalfType())), floats)
    if stored == "float8_e4m3fn":  # Its bits, moved into a float16's places, are the value divided by 256.
        bits = builder.and_(builder.shl(builder.sext(value, halves), constant(halves, 7)), constant(halves, ~0x4000))
        return builder.fmul(widen(builder, bits, "float16"), constant(floats, 256.0))
    if stored == "float32":
        return value
    return (builder.uitofp if stored in ("uint8", "bool") else builder.sitofp)(value, floats)


def narrow(builder: Any, value: Any, stored: str) -> Any:
    """Emit the stored form of float32 values, rounded to the nearest and to even on a tie."""
    words, halves = _like(value, I32), _like(value, I16)
    if stored == "bfloat16":
        bits = builder.bitcast(value, words)
        odd = builder.and_(builder.lshr(bits, constant(words, 16)), constant(words, 1))
        rounded = builder.add(bits, builder.add(odd, constant(words, 0x7FFF)))
        rounded = builder.select(builder.fcmp_unordered("uno", value, value), constant(words, 0x7FC00000), rounded)
        return builder.trunc(builder.lshr(rounded, constant(words, 16)), halves)
    if stored == "float16":
        return builder.bitcast(builder.fptrunc(value, _like(value, ir.HalfType())), halves)
    if stored == "float32":
        return value
    return builder.fptosi(call(builder, "llvm.rint", value.type, value), _like(value, _STORED_INTEGERS[stored]))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == vector else repeat(builder, context.cast(builder, value, kind, types.float32))


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", ir.VectorType(I32, LANES)(list(range(LANES))), repeat(builder, count))


@intrinsic
def load(typing: Any, pointer: Any, count: Any) -> Any:
    """`load(pointer, count)`: the next LANES elements, of which those past `count` are zero and are not touched."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.VectorType(pointer.element, LANES)
        result = cgutils.alloca_once(builder, kind)
        with builder.if_else(builder.icmp_signed(">=", values[1], I32(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(read(builder, values[0], kind), result)
            with part:
                mask = _first_lanes(builder, values[1])
                builder.store(call(builder, "llvm.masked.load", kind, values[0], I32(1), mask, kind(None)), result)
        return widen(builder, builder.load(result), pointer.stored)

    return vector(pointer, types.int32), emit


@intrinsic
def store(typing: Any, pointer: Any, value: Any, count: Any) -> Any:
    """`store(pointer, vector, count)`: write the first `count` lanes, or all if there are fewer."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        stored = narrow(builder, values[1], pointer.stored)
        with builder.if_else(builder.icmp_signed(">=", values[2], I32(LANES)), likely=True) as (whole, part):
            with whole:
                write(builder, stored, values[0])
            with part:
                mask = _first_lanes(builder, values[2])
                call(builder, "llvm.masked.store", ir.VoidType(), stored, values[0], I32(1), mask)

    return types.none(pointer, vector, types.int32), emit


@intrinsic
def fields(typing: Any, known: Any) -> Any:
    """The integers of a `Constant`, as a tuple."""
    kind = types.UniTuple(types.int64, len(known.value))
    return kind(known), lambda context, builder, *_: context.make_tuple(builder, kind, list(map(I64, known.value)))


@intrinsic(prefer_literal=True)
def scratch(typing: Any, count: Any) -> Any:
    """`scratch(count)`: room for a constant number of float32 values, on this thread's stack."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once(builder, FLOATS, -(-count.literal_value // LANES)), F32.as_pointer())

    return Pointer("float32")(count), emit


@intrinsic
def keep_first(typing: Any, value: Any, count: Any, other: Any) -> Any:
    """`keep_first(vector, count, other)`: `other` in place of the lanes past `count`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        rest = _as_vector(context, builder, values[2], other)
        return builder.select(_first_lanes(builder, values[1]), values[0], rest)

    return vector(vector, types.int32, other), emit


def _on_vectors(build: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return build(builder, *(_as_vector(context, builder, value, kind) for value, kind in pairs))

    return emit


def _lanewise(returns: Any, build: Callable[..., Any]) -> Any:
    """A function of vectors, or of numbers that stand for vectors, whose code `build(builder, *vectors)` emits."""
    emit = _on_vectors(build)
    if build.__code__.co_argcount == 2:
        return intrinsic(lambda typing, x: (returns(x), emit))
    return intrinsic(lambda typing, x, y: (returns(x, y), emit))


def _exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^n · exp(r), with |r| ≤ ln(2) / 2 and a Taylor series. It is 0 below -88, and saturates above 88."""
    words = ir.VectorType(I32, LANES)

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return call(builder, "llvm.fma", FLOATS, a, b, c)

    for comparison, bound in (("<", constant(FLOATS, -88.0)), (">", constant(FLOATS, 88.0))):
        x = builder.select(builder.fcmp_ordered(comparison, x, bound), bound, x)
    # Adding 1.5 · 2^23 leaves the nearest integer, here with the exponent's bias, in the lowest bits.
    magic = constant(FLOATS, 1.5 * 2**23 + 127)
    shifted = multiply_add(x, constant(FLOATS, 1.4426950408889634), magic)
    n = builder.fsub(shifted, magic)
    r = multiply_add(n, constant(FLOATS, 2.1219444e-4), multiply_add(n, constant(FLOATS, -0.693359375), x))
    series = constant(FLOATS, 1 / 720)
    for factorial in (120, 24, 6, 2, 1, 1):
        series = multiply_add(series, r, constant(FLOATS, 1 / factorial))
    return builder.fmul(
        series, builder.bitcast(builder.shl(builder.bitcast(shifted, words), constant(words, 23)), FLOATS)
    )


splat = _lanewise(vector, lambda builder, x: x)
exp = _lanewise(vector, _exp)
magnitude = _lanewise(vector, lambda builder, x: call(builder, "llvm.fabs", FLOATS, x))
# A NaN in the first argument is kept.
maximum = _lanewise(vector, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", y, x), y, x))
# `where_positive(x, y)` is y where x is positive or NaN, and 0 elsewhere.
where_positive = _lanewise(
    vector, lambda builder, x, y: builder.select(builder.fcmp_unordered(">", x, FLOATS(None)), y, FLOATS(None))
)
total = _lanewise(
    types.float32, lambda builder, x: call(builder, "llvm.vector.reduce.fadd", F32, F32(-0.0), x, flags=("reassoc",))
)
largest = _lanewise(types.float32, lambda builder, x: call(builder, "llvm.vector.reduce.fmax", F32, x))


def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    stored, value = signature.args[0].stored, builder.load(_advance(context, builder, signature, values))
    if stored in _STORED_FLOATS:
        return widen(builder, value, stored)
    return (builder.zext if stored in ("uint8", "bool") else builder.sext)(value, I64)


def _set(context: Any, builder: Any, signature: Any, values: Any) -> None:
    pointer = signature.args[0]
    value = context.cast(builder, values[2], signature.args[2], pointer.value)
    floating = pointer.stored in _STORED_FLOATS
    value = narrow(builder, value, pointer.stored) if floating else builder.trunc(value, pointer.element)
    builder.store(value, _advance(context, builder, signature, values))


def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


def _define(operation: Any, operands: tuple[Any, ...], returns: Callable[[Any], Any], emit: Callable[..., Any]) -> None:
    """Teach Numba an operator. `returns` gives the result's type from the first operand's."""

    def result(*kinds: Any) -> Any:
        return returns(kinds[0]) if all(map(isinstance, kinds, operands)) else None

    # Numba reads the number of operands from the signature.
    typer = (lambda x: result(x), lambda x, y: result(x, y), lambda x, y, z: result(x, y, z))[len(operands) - 1]
    type_callable(operation)(lambda context: typer)
    lower_builtin(operation, *operands)(emit)


def _define_arithmetic(name: str, instruction: str) -> None:
    emit = _on_vectors(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=("contract",)))
    for operation in (getattr(operator, name), getattr(operator, f"i{name}")):
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            _define(operation, operands, lambda _: vector, emit)


for _names in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_arithmetic(*_names)
_define(operator.add, (Pointer, types.Integer), lambda pointer: pointer, _advance)
_define(operator.iadd, (Pointer, types.Integer), lambda pointer: pointer, _advance)
# An empty tensor arrives as a null pointer, which is false: an optional argument that needs no variant of its own.
_define(bool, (Pointer,), lambda _: types.boolean, lambda _, builder, __, values: cgutils.is_not_null(builder, *values))
_define(operator.getitem, (Pointer, types.Integer), lambda pointer: pointer.value, _get)
_define(operator.setitem, (Pointer, types.Integer, types.Number), lambda _: types.none, _set)
