"""Dropout whose mask is a hash of a seed and a place, so it is never stored and no thread count changes it.

The seed comes from PyTorch's generator, which `torch.manual_seed` sets and activation checkpointing restores.
"""

from typing import Any

from .cpu_runtime import kernel, share
from .cpu_vectors import FLOATS, I32, I64, LANES, constant, load, repeat, splat, store, vector

try:
    from llvmlite import ir
    from numba.core import types
    from numba.extending import intrinsic
except ImportError as error:
    raise ImportError("The CPU kernels need Numba: pip install numba") from error

_WORDS = ir.VectorType(I32, LANES)
_STREAM = 4096


def dropout_rule(probability: float, scale: float = 1.0) -> tuple[int, float]:
    """The 32-bit draw below which a value is dropped, and the factor for those that are kept."""
    return min(round(probability * 2**32), 2**32 - 1), scale / (1 - probability)


@intrinsic
def stream_key(typing: Any, seed: Any, stream: Any) -> Any:
    """Output number `stream` of the SplitMix64 generator."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bits = builder.add(values[0], builder.mul(values[1], I64(0x9E3779B97F4A7C15)))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, I64(shift))), I64(factor))
        return bits

    return types.int64(types.int64, types.int64), emit


@intrinsic
def dropout_factors(typing: Any, key: Any, place: Any, rule: Any) -> Any:
    """What dropout multiplies the LANES values from `place` on by: 0, or the rule's factor.

    The draw is Wellons' `triple32` hash of the place. Half of the key goes in before it, and half after one round.
    """

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def words(value: Any) -> Any:
            return repeat(builder, builder.trunc(value, I32))

        key, place, rule = values
        bits = builder.add(builder.add(words(key), _WORDS(list(range(LANES)))), words(place))
        for shift, factor in ((17, 0xED5AD4BB), (11, 0xAC4C1B51), (15, 0x31848BAB)):
            bits = builder.xor(bits, builder.lshr(bits, constant(_WORDS, shift)))
            if shift == 11:
                bits = builder.xor(bits, words(builder.lshr(key, I64(32))))
            bits = builder.mul(bits, constant(_WORDS, factor))
        kept = builder.icmp_unsigned(">=", bits, words(builder.extract_value(rule, 0)))
        return builder.select(kept, repeat(builder, builder.extract_value(rule, 1)), FLOATS(None))

    return vector(types.int64, types.int64, rule), emit


@kernel
def drop_and_add(thread: int, threads: int, x: Any, residual: Any, out: Any, count: int, seed: int, rule: Any) -> None:
    """`out = dropout(x) + residual`. The residual is optional."""
    start, stop = share((count + _STREAM - 1) // _STREAM, thread, threads)
    for stream in range(start, stop):
        key, first = stream_key(seed, stream), stream * _STREAM
        length = min(_STREAM, count - first)
        for i in range(0, length, LANES):
            value = load(x + first + i, length - i) * (dropout_factors(key, i, rule) if rule[0] else splat(rule[1]))
            if residual:
                value += load(residual + first + i, length - i)
            store(out + first + i, value, length - i)
