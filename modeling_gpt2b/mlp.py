"""The feed-forward layer."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers.activations import ACT2FN

from .configuration_gpt2b import GPT2BConfig
from .initialization import block_linear, depth_scale
from .ops import drop, project

# PyTorch's own modules, which the kernels know. Transformers spells some of these out in several steps.
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": lambda: nn.GELU("tanh"),
    "gelu_pytorch_tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


def build_activation(name: str) -> nn.Module:
    return _ACTIVATIONS[name]() if name in _ACTIVATIONS else ACT2FN[name]


class GPT2BMLP(nn.Module):
    """`down(act(up(x)))`, or `down(act(gate(x)) * up(x))` when gated."""

    def __init__(self, config: GPT2BConfig, layer_idx: int) -> None:
        super().__init__()
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj = block_linear(width, inner, bias) if config.gated_mlp else None
        self.up_proj = block_linear(width, inner, bias)
        self.down_proj = block_linear(inner, width, bias, depth_scale(config, layer_idx))
        self.act_fn = build_activation(config.hidden_act)
        self.dropout = nn.Dropout(config.activation_dropout)

    def forward(
        self,
        hidden_states: Tensor,
        norm: nn.Module | None = None,
        residual: Tensor | None = None,
        record: object = None,
    ) -> Tensor:
        widening = (self.up_proj,) if self.gate_proj is None else (self.gate_proj, self.up_proj)
        (inner,) = project(hidden_states, *widening, norm=norm, activation=self.act_fn)
        return project(drop(self.dropout, inner), self.down_proj, residual=residual)[0]
