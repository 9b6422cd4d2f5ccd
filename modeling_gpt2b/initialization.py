"""Scaled initialization. Transformers' guarded functions do the drawing, so loaded weights are never touched.

A block's linear layers carry their own scale, since Transformers skips modules that own no parameters.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_gpt2b import GPT2BConfig
from .ops import is_ordinary
from .training_ops import draw_seed

Layer = TypeVar("Layer", bound=nn.Module)
_DRAWN_TOGETHER = 2**20
_HE_GAIN_SQUARED = 2 / (1 + 0.01**2)
# Each method's distribution, and its deviation from `initializer_range`, the fan-in and the fan-out.
METHODS: dict[str, tuple[str, Callable[[float, int, int], float]]] = {
    "normal": ("normal", lambda s, fan_in, fan_out: s),
    "uniform": ("uniform", lambda s, fan_in, fan_out: s),
    "xavier_uniform": ("uniform", lambda s, fan_in, fan_out: math.sqrt(2 / (fan_in + fan_out))),
    "xavier_normal": ("normal", lambda s, fan_in, fan_out: math.sqrt(2 / (fan_in + fan_out))),
    "kaiming_uniform": ("uniform", lambda s, fan_in, fan_out: math.sqrt(_HE_GAIN_SQUARED / fan_in)),
    "kaiming_normal": ("normal", lambda s, fan_in, fan_out: math.sqrt(_HE_GAIN_SQUARED / fan_in)),
    "orthogonal": ("orthogonal", lambda s, fan_in, fan_out: s / math.sqrt(max(fan_in, fan_out))),
    "small_init": ("normal", lambda s, fan_in, fan_out: math.sqrt(2 / fan_in)),
    "adaptive": ("uniform", lambda s, fan_in, fan_out: math.sqrt(1 / fan_in)),
}


def depth_scale(config: GPT2BConfig, layer: int) -> float:
    """What multiplies the weights that write into the residual stream."""
    layers = config.num_hidden_layers
    if config.init_strategy == "linear_decay":
        return 1 - 0.5 * layer / max(1, layers - 1)
    if config.init_strategy == "sqrt_depth":
        return 1 / math.sqrt(2 * layers)
    return 0.5 if layer == layers - 1 else 1.0


def embedding_deviation(config: GPT2BConfig) -> float:
    return config.initializer_range * (0.8 if config.hidden_size >= 2048 else 1.0)


def undrawn(cls: type[Layer], *args: Any, **kwargs: Any) -> Layer:
    """A layer without PyTorch's own random weights, which take as long to draw as those that replace them."""
    layer = cls.__new__(cls)
    layer.__dict__["reset_parameters"] = lambda: None
    cls.__init__(layer, *args, **kwargs)
    del layer.reset_parameters
    return layer


def _draw(weight: Tensor, distribution: Callable[..., Tensor], *bounds: float) -> None:
    """PyTorch draws on one CPU thread, so each piece of a large weight gets a generator of its own."""
    values = weight.detach()
    splits = is_ordinary(values) and values.is_cpu and values.is_contiguous() and not values.is_inference()
    if not splits or values.numel() <= _DRAWN_TOGETHER or getattr(weight, "_is_hf_initialized", False):
        distribution(weight, *bounds)
        return
    pieces, seed = values.view(-1).split(_DRAWN_TOGETHER), draw_seed()
    generators = [torch.Generator().manual_seed(seed + index) for index in range(len(pieces))]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda piece, generator: distribution(piece, *bounds, generator), pieces, generators))


def block_linear(fan_in: int, fan_out: int, bias: bool, scale: float = 1.0) -> nn.Linear:
    """A plain `nn.Linear`, marked to be drawn by `init_method` and multiplied by `scale`."""
    linear = undrawn(nn.Linear, fan_in, fan_out, bias=bias)
    linear.init_scale = scale  # type: ignore[assignment]
    return linear


@torch.no_grad()
def draw_block_weight(config: GPT2BConfig, weight: Tensor, fan_out: int, scale: float) -> None:
    """Draw one [fan_out, fan_in] matrix, or a stack of them."""
    fan_in = weight.shape[-1]
    distribution, formula = METHODS[config.init_method]
    deviation = formula(config.initializer_range, fan_in, fan_out) * scale
    if distribution == "normal":
        _draw(weight, init.normal_, 0.0, deviation)
    elif distribution == "uniform":
        _draw(weight, init.uniform_, -deviation * math.sqrt(3), deviation * math.sqrt(3))
    elif not weight.is_meta and not getattr(weight, "_is_hf_initialized", False):
        # QR needs float32.
        matrices = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
        for matrix in matrices.view(-1, fan_out, fan_in):
            init.orthogonal_(matrix, gain=config.initializer_range * scale)
        init.copy_(weight, matrices)


def initialize(config: GPT2BConfig, module: nn.Module) -> None:
    """Initialize the parameters that `module` itself owns."""
    if hasattr(module, "dequantize"):  # quantized weights are only ever loaded
        return
    if isinstance(module, nn.Linear):
        if (scale := getattr(module, "init_scale", None)) is not None:
            draw_block_weight(config, module.weight, module.out_features, scale)
        else:
            _draw(module.weight, init.normal_, 0.0, 0.5 * embedding_deviation(config))
    elif isinstance(module, nn.Embedding):
        _draw(module.weight, init.normal_, 0.0, embedding_deviation(config))
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        init.ones_(module.weight)
    else:
        for name, (fan_out, scale) in getattr(module, "init_stacks", {}).items():
            draw_block_weight(config, getattr(module, name), fan_out, scale)
    for name, parameter in module.named_parameters(recurse=False):
        if name.endswith("bias"):
            init.zeros_(parameter)
