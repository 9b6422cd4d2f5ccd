"""CPU kernels of low-memory training. Their PyTorch references are in optimizers.py and compression.py."""

from typing import Any

from numpy import float32, floor, int32, sqrt, uint32

from modeling_gpt2b.cpu_runtime import helper, kernel, share
from modeling_gpt2b.cpu_vectors import LANES, largest, load, magnitude, maximum, splat, store


@helper
def _bits(value: Any) -> Any:
    return float32(value).view(int32)


@helper
def _float(bits: Any) -> Any:
    return int32(bits).view(float32)


@helper
def _mix(word: Any) -> Any:
    return uint32(word ^ (word >> uint32(15)))


@kernel
def adamw_8bit(
    thread: int,
    threads: int,
    weight: Any,
    grad: Any,
    mean: Any,
    spread: Any,
    count: int,
    beta1: Any,
    beta2: Any,
    shrink: Any,
    rate: Any,
    eps: Any,
    ratio_unit: Any,
    seed: int,
    rms_offset: int,
    round_weight: int,
) -> None:
    start, stop = share(count, thread, threads)
    one, dropped = float32(1), int32(0xFFFF if round_weight else 0)
    for i in range(start, stop):
        noise = _mix(uint32(_mix(uint32(_mix(uint32(i + seed)) * uint32(0x7FEB352D))) * uint32(0x31848BAB)))
        rms, gradient = _float((spread[i] + rms_offset) << 20), grad[i]
        new_mean = beta1 * (float32(int32(mean[i])) * ratio_unit * rms) + (one - beta1) * gradient
        rms = sqrt(beta2 * rms * rms + (one - beta2) * gradient * gradient)
        weight[i] = _float((_bits(weight[i] * shrink - rate * new_mean / (rms + eps)) + (noise & dropped)) & ~dropped)
        code = int32((int32(_bits(rms) + ((noise >> 4) & 0xFFFFF)) >> 20) - rms_offset)
        code = min(max(code, int32(0)), int32(255))
        dither = (float32(int32(noise >> 24)) + float32(0.5)) * float32(1 / 256)
        ratio = int32(floor(new_mean / (_float((code + rms_offset) << 20) * ratio_unit) + dither))
        mean[i] = min(max(ratio, int32(-127)), int32(127))
        spread[i] = code


@kernel
def compress_groups(
    thread: int, threads: int, values: Any, codes: Any, scales: Any, groups: int, size: int, unit: float
) -> None:
    start, stop = share(groups, thread, threads)
    for group in range(start, stop):
        peak = splat(1e-30)
        for i in range(group * size, (group + 1) * size, LANES):
            peak = maximum(magnitude(load(values + i, LANES)), peak)
        scales[group] = largest(peak) * unit
        inverse = splat(float32(1) / scales[group])
        for i in range(group * size, (group + 1) * size, LANES):
            store(codes + i, load(values + i, LANES) * inverse, LANES)


@kernel
def expand_groups(thread: int, threads: int, codes: Any, scales: Any, values: Any, groups: int, size: int) -> None:
    start, stop = share(groups, thread, threads)
    for group in range(start, stop):
        for i in range(group * size, (group + 1) * size, LANES):
            store(values + i, load(codes + i, LANES) * scales[group], LANES)
