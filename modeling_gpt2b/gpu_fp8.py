"""Training with fp8 matrix products, through torchao."""

from typing import Any

import torch
from torch import nn


def enable_fp8(model: nn.Module) -> None:
    """Take the blocks' products in fp8, in place. Weights, the optimizer, the head and checkpoints stay as they are."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
        raise ValueError("fp8 training needs a GPU of compute capability 8.9 or later, such as an H100. Use bf16.")
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise ImportError('fp8 training needs torchao. Install the "fp8" extra.') from None

    def converts(module: Any, name: str) -> bool:
        # `init_scale` marks a block's own layers, not the head or an adapter. A router needs its precision.
        is_large = hasattr(module, "init_scale") and not name.endswith("mlp.gate")
        return is_large and module.in_features % 16 == module.out_features % 16 == 0

    # Padding lets a batch have any number of tokens.
    convert_to_float8_training(model, module_filter_fn=converts, config=Float8LinearConfig(pad_inner_dim=True))
