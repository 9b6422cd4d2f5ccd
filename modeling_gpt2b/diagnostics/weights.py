"""Each weight's figures, beside the deviation that the initialization scheme gives it."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from ..configuration_gpt2b import GPT2BConfig
from ..initialization import METHODS, depth_scale, embedding_deviation
from .results import WeightStatistics
from .summaries import summarize

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)(?:\.|$)")
_BLOCK_MATRIX = re.compile(r"\.(\w+_proj|gate)\.weight$|\.experts\.\w+_proj$")


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def weight_statistics(model: Any) -> dict[str, WeightStatistics]:
    return {
        name: WeightStatistics(name, layer_of(name), summarize(tensor), _expected_std(model.config, name, tensor))
        for name, tensor in _dense_weights(model)
    }


def _dense_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """One at a time, whether quantized, offloaded, sharded or under an adapter. A tied weight comes once."""
    names = {name for name, _ in model.named_parameters()}
    for path, module in model.named_modules():
        own = [name for name, _ in module.named_parameters(recurse=False) if f"{path}.{name}" in names]
        for name in own:
            with align_module_device(module):
                tensor = getattr(module, name).detach()
                if name == "weight" and hasattr(module, "dequantize"):
                    tensor = module.dequantize(torch.float32)
            if tensor.is_floating_point() and tensor.numel():
                whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
                yield f"{path}.{name}".replace(".base_layer.", "."), whole


def _expected_std(config: GPT2BConfig, name: str, tensor: Tensor) -> float | None:
    if (layer := layer_of(name)) is None:
        if name.endswith(("embed_tokens.weight", "embed_positions.weight", "relative_bias.weight")):
            return embedding_deviation(config)
        return 0.5 * embedding_deviation(config) if name in ("lm_head.weight", "score.weight") else None
    if not _BLOCK_MATRIX.search(name):
        return None
    fan_out, fan_in = tensor.shape[-2:]
    if name.endswith("gate_up_proj"):  # two matrices in one
        fan_out //= 2
    writes_to_stream = "o_proj" in name or "down_proj" in name
    deviation = METHODS[config.init_method][1](config.initializer_range, fan_in, fan_out)
    return deviation * (depth_scale(config, layer) if writes_to_stream else 1.0)
