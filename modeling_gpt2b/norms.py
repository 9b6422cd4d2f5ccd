"""The normalization layers."""

import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_gpt2b import GPT2BConfig


class RMSNorm(nn.RMSNorm):
    """PyTorch's RMSNorm, which also takes the half-precision input that autocast gives a QK norm."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.normalized_shape, self.weight, self.eps)


def build_norm(config: GPT2BConfig, width: int) -> nn.Module:
    if config.norm_type == "rmsnorm":
        return RMSNorm(width, eps=config.layer_norm_eps)
    return nn.LayerNorm(width, eps=config.layer_norm_eps, bias=config.norm_bias)
