"""One large layer through our integer kernels and through torchao's, in billions of weights a second."""

from functools import partial

import torch
from common import alternate
from torch import Tensor, nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

from modeling_gpt2b.quantization_layers import QuantizedLinear

OUTPUTS, WIDTH, GROUP = 10240, 2560, 32
COPIES = 6  # together they overflow the CPU's cache


def ours(dense: nn.Linear, format: str) -> list[nn.Module]:
    tensors, layers = QuantizedLinear.quantize(dense.weight, format), []
    for _ in range(COPIES):
        layers.append(QuantizedLinear(dense, format))
        layers[-1].hold({name: tensor.clone() for name, tensor in tensors.items()})
    return list(layers)


def torchao_int8(dense: nn.Linear, config: object) -> list[nn.Module]:
    layers = nn.ModuleList(nn.Linear(WIDTH, OUTPUTS, bias=False, device="meta") for _ in range(COPIES))
    for layer in layers:
        layer.weight = nn.Parameter(dense.weight)
    quantize_(layers, config)
    return list(layers)


def torchao_int4() -> list[partial[Tensor]]:
    """The PyTorch operation behind torchao's int4 on the CPU."""
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (OUTPUTS, WIDTH), dtype=torch.int32), 1)
    scales = torch.rand(WIDTH // GROUP, OUTPUTS, 2).bfloat16()
    product = torch._weight_int4pack_mm_for_cpu
    return [partial(product, mat2=packed.clone(), qGroupSize=GROUP, qScaleAndZeros=scales) for _ in range(COPIES)]


@torch.no_grad()
def main() -> None:
    dense = nn.Linear(WIDTH, OUTPUTS, bias=False, dtype=torch.bfloat16)
    sides = {
        "int8": ours(dense, "int8"),
        "int4": ours(dense, "int4"),
        "torchao int8, weights only": torchao_int8(dense, Int8WeightOnlyConfig()),
        "torchao int8, with activations": torchao_int8(dense, Int8DynamicActivationInt8WeightConfig()),
        "torchao int4": torchao_int4(),
    }
    for rows in (1, 8, 128):
        x = torch.randn(rows, WIDTH).bfloat16()
        jobs = {name: lambda layers=layers, x=x: [layer(x) for layer in layers] for name, layers in sides.items()}
        for name, seconds in alternate(jobs, 3).items():
            print(f"{rows} rows, {name}: {COPIES * OUTPUTS * WIDTH / seconds / 1e9:.1f}")


if __name__ == "__main__":
    main()
