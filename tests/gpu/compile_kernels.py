"""Compiles the Triton kernels at the `2b` shape for a GPU that need not be here: python compile_kernels.py 90"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from modeling_gpt2b import gpu_linear, gpu_loss, gpu_ring_attention
from modeling_gpt2b.cache import RingCache
from modeling_gpt2b.kernel_inputs import Norm, Projection
from modeling_gpt2b.positions import Rotation
from modeling_gpt2b.quantization_formats import empty_weight

capability, kernels, launch = int(sys.argv[1]), [], triton.JITFunction.run
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
triton.JITFunction.run = lambda *args, warmup, **kwargs: kernels.append(launch(*args, warmup=True, **kwargs))
gpu_linear.overlaps = gpu_ring_attention.overlaps = lambda device: capability >= 90


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


for format in ("dense", "int8", "int6", "int4", *(["fp8"] if capability >= 89 else [])):
    weight, scales = (empty(2560, 2560), None) if format == "dense" else empty_weight(2560, 2560, format)
    linear, norm = Projection(weight, empty(2560), scales, format, 2560), Norm(empty(2560), empty(2560), 1e-5, True)
    for rows in (1, 32):
        gpu_linear.project(empty(rows, 1, 2560), [linear] * 3, norm, None, None)
        if format == "dense":
            gpu_linear.project(empty(rows, 1, 2560), [linear] * 2, None, "gelu", empty(rows, 1, 2560))

angles = torch.empty(1, 1, 1, 64)
for rows, added, rotation in ((1, None, None), (32, torch.empty(1, 20, 1, 64), Rotation(angles, angles))):
    heads = empty(rows, 20, 1, 128)
    gpu_ring_attention.store_and_attend(RingCache([64], 64, heads), 0, heads, heads, heads, added, rotation, 0.1)
gpu_loss.cross_entropy_in_place(empty(2, 50304), torch.zeros(2, dtype=torch.long), 50257, 1.0)

print(
    json.dumps(
        [{"shared": each.metadata.shared, "waits": "griddepcontrol.wait" in each.asm["ptx"]} for each in kernels]
    )
)
