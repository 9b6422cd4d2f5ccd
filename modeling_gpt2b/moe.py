"""Mixture of experts: top-k routing that drops no token, with the experts stacked as Mixtral stacks them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_gpt2b import GPT2BConfig
from .initialization import block_linear, depth_scale
from .kernel_inputs import Projection
from .mlp import build_activation
from .ops import drop, grouped_linear, is_unhooked, mix_experts, normalize, project
from .outputs import Record


class GPT2BExperts(nn.Module):
    """`gate_up_proj` (or `up_proj` without a gate) and `down_proj`, as [experts, out, in], each with a `_bias`."""

    def __init__(self, config: GPT2BConfig, layer_idx: int) -> None:
        super().__init__()
        assert config.num_experts is not None
        width, inner = config.hidden_size, config.intermediate_size
        self.gated = config.gated_mlp
        self.widening = "gate_up_proj" if self.gated else "up_proj"
        for name, shape in {self.widening: (inner * (1 + self.gated), width), "down_proj": (width, inner)}.items():
            self.register_parameter(name, nn.Parameter(torch.empty(config.num_experts, *shape)))
            bias = nn.Parameter(torch.empty(config.num_experts, shape[0])) if config.mlp_bias else None
            self.register_parameter(f"{name}_bias", bias)
        self.init_stacks = {self.widening: (inner, 1.0), "down_proj": (width, depth_scale(config, layer_idx))}
        self.act_fn = build_activation(config.hidden_act)
        self.dropout = nn.Dropout(config.activation_dropout)

    def forward(self, hidden_states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Mix the `chosen` experts' outputs by `shares`, both [tokens, k]."""
        if not self.dropout.training and is_unhooked(self.dropout):
            widening, down = (Projection(*self._stack(name)) for name in (self.widening, "down_proj"))
            if (mixed := mix_experts(hidden_states, chosen, shares, widening, down, self.act_fn)) is not None:
                return mixed
        experts, order = chosen.flatten().sort(stable=True)
        inner = self._apply_stack(self.widening, hidden_states.index_select(0, order // chosen.shape[1]), experts)
        if self.gated:
            gate, up = inner.chunk(2, dim=-1)
            inner = self.act_fn(gate) * up
        else:
            inner = self.act_fn(inner)
        outputs = self._apply_stack("down_proj", drop(self.dropout, inner), experts)
        outputs = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (outputs * shares[..., None]).sum(dim=1).to(outputs.dtype)

    def _apply_stack(self, name: str, rows: Tensor, experts: Tensor) -> Tensor:
        return grouped_linear(rows, experts, *self._stack(name))

    def _stack(self, name: str) -> tuple[Tensor, Tensor | None]:
        return getattr(self, name), getattr(self, f"{name}_bias")


class GPT2BMoE(nn.Module):
    """Takes the place of `GPT2BMLP`."""

    def __init__(self, config: GPT2BConfig, layer_idx: int) -> None:
        super().__init__()
        assert config.num_experts is not None
        self.top_k = config.num_experts_per_tok
        self.gate = block_linear(config.hidden_size, config.num_experts, bias=False)
        self.experts = GPT2BExperts(config, layer_idx)

    def forward(
        self,
        hidden_states: Tensor,
        norm: nn.Module | None = None,
        residual: Tensor | None = None,
        record: Record | None = None,
    ) -> Tensor:
        tokens = (hidden_states if norm is None else normalize(norm, hidden_states)).flatten(0, -2)
        (router_logits,) = project(tokens, self.gate)
        if record is not None:
            record.router_logits = router_logits
        best, chosen = router_logits.float().topk(self.top_k)
        output = self.experts(tokens, chosen, best.softmax(dim=-1)).view(hidden_states.shape)
        return output if residual is None else residual + output


class RouterStatistics(NamedTuple):
    load: Tensor  # [layers, experts]: the share of tokens that chose each expert; a layer's sum is k
    probability: Tensor  # [layers, experts]: the router's mean probability

    @property
    def balance_loss(self) -> Tensor:
        """k when every layer is even. Each layer counts alone, so that two lopsided ones cannot cancel out."""
        return (self.load * self.probability).sum(dim=1).mean() * self.load.shape[1]


def router_statistics(router_logits: Sequence[Tensor], top_k: int, real: Tensor | None = None) -> RouterStatistics:
    """Summarize the `router_logits` of a model's output over the tokens where `real`, [batch, tokens], is set."""
    logits = torch.stack([layer.to(router_logits[0].device) for layer in router_logits]).float()
    counted = torch.ones_like(logits[0, :, :1]) if real is None else (real != 0).reshape(-1, 1).to(logits)
    counted = counted / counted.sum().clamp(min=1)
    chosen = F.one_hot(logits.topk(top_k).indices, logits.shape[-1]).sum(dim=2)
    return RouterStatistics((chosen * counted).sum(dim=1), (logits.softmax(dim=-1) * counted).sum(dim=1))
