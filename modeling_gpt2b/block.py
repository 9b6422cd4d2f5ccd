"""One decoder block: attention, optional cross-attention and an MLP, each added to the residual stream."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import GPT2BAttention, GPT2BCrossAttention
from .configuration_gpt2b import GPT2BConfig
from .gpu_training import compiled_for_training
from .masks import Mask
from .mlp import GPT2BMLP
from .moe import GPT2BMoE
from .norms import build_norm
from .ops import drop, is_unhooked, normalize
from .outputs import Record
from .positions import Rotation


class GPT2BBlock(GradientCheckpointingLayer):
    def __init__(self, config: GPT2BConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = build_norm(config, config.hidden_size)
        self.self_attn = GPT2BAttention(config, layer_idx)
        if config.add_cross_attention:
            self.cross_attn_layernorm = build_norm(config, config.hidden_size)
            self.cross_attn = GPT2BCrossAttention(config, layer_idx)
        self.post_attention_layernorm = build_norm(config, config.hidden_size)
        self.mlp = (GPT2BMLP if config.num_experts is None else GPT2BMoE)(config, layer_idx)
        self.dropout = nn.Dropout(config.residual_dropout)
        self.norm_first = config.norm_position == "pre"
        self.parallel = config.parallel_residual
        self.residual_scale = config.residual_scale
        self.survival_prob = config.survival_prob

    def forward(
        self, hidden_states: Tensor, encoder_states: Tensor | None = None, cache: Cache | None = None, **kwargs: Any
    ) -> Tensor:
        scale = self.residual_scale
        # Stochastic depth. A skipped block would leave a hole in a cache, so none is skipped while one is filled.
        if self.training and self.survival_prob < 1 and cache is None:
            if torch.rand((), device="cpu") >= self.survival_prob:
                # Zero gradients, not none: distributed training waits for every parameter.
                shards = (part.to_local() if hasattr(part, "to_local") else part for part in self.parameters())
                return hidden_states + sum(shard.flatten()[:0].sum() for shard in shards)
            scale /= self.survival_prob
        transform = GPT2BBlock.transform
        if hidden_states.is_cuda and self.training and cache is None:
            transform = compiled_for_training(transform, self, hidden_states)
        return transform(self, hidden_states, encoder_states, cache, scale, **kwargs)

    def transform(
        self,
        hidden: Tensor,
        encoder_states: Tensor | None,
        cache: Cache | None,
        scale: float,
        mask: Mask,
        rotation: Rotation | None = None,
        cross_mask: Mask | None = None,
        record: Record | None = None,
        **kwargs: Any,
    ) -> Tensor:
        block_input = hidden

        def add(stream: Tensor, norm: nn.Module, branch: nn.Module, **inputs: Any) -> Tensor:
            source = block_input if self.parallel else stream
            if not self.norm_first:
                return normalize(norm, drop(self.dropout, branch(source, record=record, **inputs), stream, scale))
            if not self.dropout.training and scale == 1 and is_unhooked(branch) and is_unhooked(self.dropout):
                # With nobody watching the branch, its kernels can take over the norm and the sum.
                return branch(source, norm=norm, residual=stream, record=record, **inputs)
            return drop(self.dropout, branch(normalize(norm, source), record=record, **inputs), stream, scale)

        own_cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        hidden = add(
            hidden, self.input_layernorm, self.self_attn, mask=mask, rotation=rotation, cache=own_cache, **kwargs
        )
        if encoder_states is not None:
            norm, branch = self.cross_attn_layernorm, self.cross_attn
            hidden = add(hidden, norm, branch, encoder_states=encoder_states, mask=cross_mask, cache=cache)
        return add(hidden, self.post_attention_layernorm, self.mlp)
