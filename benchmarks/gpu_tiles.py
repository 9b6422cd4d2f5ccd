"""The GPU report's search over the decoding kernels' tile sizes, beside those that `choose_tiling` picks."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from gpu_common import DEVICE, Figures, Subject, seconds

from modeling_gpt2b import gpu_linear
from modeling_gpt2b.gpu_linear import Tiling
from modeling_gpt2b.kernel_inputs import Norm, Projection
from modeling_gpt2b.quantization_formats import empty_weight

UNCACHED_BYTES = 2**29  # of weights that are read in turn, ten times an H100's L2 cache
_gpu_lock: AbstractContextManager[object] = nullcontext()


class Matmul(NamedTuple):
    name: str
    inputs: int
    outputs: tuple[int, ...]
    normalizes: bool
    activation: str | None
    rows: int
    format: str


def matmuls(subject: Subject, rows: int, format: str) -> list[Matmul]:
    config = subject.config()
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    return [
        Matmul("qkv", width, (queries, keys, keys), True, None, rows, format),
        Matmul("o", queries, (width,), False, None, rows, format),
        Matmul("up", width, (inner,) * (1 + config.gated_mlp), True, config.hidden_act, rows, format),
        Matmul("down", inner, (width,), False, None, rows, format),
    ]


def candidates(matmul: Matmul) -> list[Tiling]:
    if matmul.rows > 1:
        shapes = ((16, 256, 4, 4), (32, 128, 4, 5), (32, 256, 4, 3), (64, 64, 4, 6), (64, 128, 4, 4), (64, 256, 4, 3))
        return [Tiling(*shape) for shape in shapes]
    outputs = (2, 4, 8, 16) if matmul.format in ("dense", "fp8") else (8, 16, 32)
    sizes = itertools.product(outputs, (256, 512, 1024, 2048), (1, 2, 4, 8))
    return [Tiling(n, k, warps) for n, k, warps in sizes if 16 <= n * k // (32 * warps) <= 64]


def _weights(matmul: Matmul, outputs: int) -> Projection:
    bias = torch.randn(outputs, dtype=torch.bfloat16, device=DEVICE)
    if matmul.format == "dense":
        return Projection(torch.randn(outputs, matmul.inputs, dtype=torch.bfloat16, device=DEVICE), bias)
    codes, scales = empty_weight(outputs, matmul.inputs, matmul.format, torch.device(DEVICE))
    codes.view(torch.uint8).random_(100)
    return Projection(codes, bias, scales.fill_(0.01), matmul.format, outputs)


def microseconds(matmul: Matmul, tiling: Tiling | None) -> float:
    """One launch among many in a graph, as in decoding. Without a tiling, cuBLAS takes the bare matmul."""
    x = torch.randn(matmul.rows, 1, matmul.inputs, dtype=torch.bfloat16, device=DEVICE)
    norm = Norm(x[0, 0], x[0, 0], 1e-5, True) if matmul.normalizes else None
    residual = None if matmul.normalizes else x.new_zeros(matmul.rows, 1, matmul.outputs[0])
    sizes = matmul.outputs if tiling else (sum(matmul.outputs),)

    def launch(layer: list[Projection]) -> None:
        if tiling is None:
            F.linear(x, layer[0].weight, layer[0].bias)
        else:
            with patch.object(gpu_linear, "choose_tiling", lambda *_: tiling):
                gpu_linear.project(x, layer, norm, matmul.activation, residual)

    layers = [[_weights(matmul, size) for size in sizes]]
    launch(layers[0])  # compiles, while other workers have the GPU
    with _gpu_lock:
        count = UNCACHED_BYTES // sum(part.weight.nbytes for part in layers[0])
        layers += [[_weights(matmul, size) for size in sizes] for _ in range(min(count, 40))]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for layer in layers * 2:
                launch(layer)
            graph.capture_end()
        graph.replay()
        return min(seconds(lambda: [graph.replay() for _ in range(2)]) for _ in range(4)) * 1e6 / (4 * len(layers))


def _try(matmul: Matmul, tiling: Tiling | None) -> float:
    from triton.runtime.errors import OutOfResources

    try:
        return round(microseconds(matmul, tiling), 2)
    except OutOfResources:
        return float("inf")
    finally:
        torch.cuda.empty_cache()


def _share_lock(lock: AbstractContextManager[object]) -> None:
    global _gpu_lock
    _gpu_lock = lock


def search(subject: Subject, formats: tuple[str, ...] = ("dense", "int8", "int4", "fp8")) -> Figures:
    """Microseconds for each tiling, fastest first. Processes compile side by side, and take turns to time."""
    jobs: list[tuple[Matmul, str, Tiling | None]] = []
    for format, rows in itertools.product(formats, (1, 32)):
        for matmul in matmuls(subject, rows, format):
            chosen = gpu_linear.choose_tiling(rows, matmul.inputs, sum(matmul.outputs), format)
            jobs += [(matmul, f"chosen: {tuple(chosen)}", chosen), *[(matmul, "cuBLAS", None)] * (format == "dense")]
            jobs += [(matmul, str(tuple(tiling)), tiling) for tiling in candidates(matmul)]
    if subject.dry:
        return {"tilings to time": len(jobs)}
    context, workers = multiprocessing.get_context("spawn"), min(os.cpu_count() or 1, 12)
    with ProcessPoolExecutor(workers, context, _share_lock, (context.Lock(),)) as pool:
        times = list(pool.map(_try, [job[0] for job in jobs], [job[2] for job in jobs]))
    figures: Figures = {f"{matmul.format}, {matmul.rows} rows, {matmul.name}": {} for matmul, *_ in jobs}
    for taken, (matmul, name, _) in sorted(zip(times, jobs, strict=True), key=lambda pair: pair[0]):
        figures[f"{matmul.format}, {matmul.rows} rows, {matmul.name}"][name] = taken
    return figures
