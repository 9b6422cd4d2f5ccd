"""Self-attention and cross-attention. `backends.py` turns their queries, keys and values into outputs."""

from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .backends import attend, attend_in_ring
from .cache import RingCache
from .configuration_gpt2b import GPT2BConfig
from .engines import EngineCall
from .initialization import block_linear, depth_scale
from .masks import Mask, Pattern
from .norms import build_norm
from .ops import normalize, project
from .outputs import Record
from .positions import Rotation


class GPT2BAttention(nn.Module):
    """Multi-head or grouped-query self-attention."""

    reports = "attentions"

    def __init__(self, config: GPT2BConfig, layer_idx: int, source_width: int | None = None) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        # Transformers' attention functions read these three, and `sliding_window`.
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.scaling = config.head_dim**-0.5
        self.is_causal = config.is_causal and source_width is None

        width, bias = config.hidden_size, config.attention_bias
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = block_linear(width, queries, bias)
        self.k_proj = block_linear(source_width or width, keys, bias)
        self.v_proj = block_linear(source_width or width, keys, bias)
        self.o_proj = block_linear(queries, width, config.attention_output_bias, depth_scale(config, layer_idx))
        self.q_norm = build_norm(config, config.head_dim) if config.qk_norm else None
        self.k_norm = build_norm(config, config.head_dim) if config.qk_norm else None
        self.dropout = nn.Dropout(config.attention_dropout)

    @property
    def sliding_window(self) -> int | None:
        return Pattern.of(self.config, self.config.layer_types[self.layer_idx]).window

    def forward(
        self,
        hidden_states: Tensor,
        mask: Mask | EngineCall,
        rotation: Rotation | None = None,
        cache: Cache | None = None,
        norm: nn.Module | None = None,
        residual: Tensor | None = None,
        record: Record | None = None,
        **kwargs: Any,
    ) -> Tensor:
        query, key, value = project(hidden_states, self.q_proj, self.k_proj, self.v_proj, norm=norm)
        query, key, value = self._heads(query, self.q_norm), self._heads(key, self.k_norm), self._heads(value)
        if rotation is not None and not isinstance(cache, RingCache):  # whose kernel rotates
            query, key = rotation.apply(query), rotation.apply(key)
        if isinstance(mask, EngineCall):
            key, value, kwargs = mask.read_cache(key, value, self.layer_idx)
            # vLLM looks for this look-up, and the call with its `scaling`, in the source of `forward`.
            function = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
            output, _ = function(self, query, key, value, mask.dense, scaling=self.scaling, **kwargs)
            output = output.reshape(*hidden_states.shape[:2], -1)
        elif isinstance(cache, RingCache):
            output = attend_in_ring(cache, self.layer_idx, query, key, value, mask, rotation, self.scaling)
        else:
            if cache is not None:
                key, value = map(mask.trim, cache.update(key, value, self.layer_idx))
            output = self._attend(query, key, value, mask, record, **kwargs)
        return project(output.flatten(2), self.o_proj, residual=residual)[0]

    def _heads(self, states: Tensor, norm: nn.Module | None = None) -> Tensor:
        """[batch, tokens, heads * head_dim] to [batch, heads, tokens, head_dim]."""
        heads = states.unflatten(-1, (-1, self.head_dim))
        return (heads if norm is None else normalize(norm, heads).to(heads.dtype)).transpose(1, 2)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, record: Record | None, **kwargs: Any
    ) -> Tensor:
        wants_weights = record is not None and record.wants_attentions
        backend = "eager" if wants_weights else self.config._attn_implementation
        dropout = self.dropout.p if self.dropout.training else 0.0
        output, weights = attend(backend, self, query, key, value, mask, self.scaling, dropout, **kwargs)
        if wants_weights:
            setattr(record, self.reports, weights)
        return output


class GPT2BCrossAttention(GPT2BAttention):
    """Attention over an encoder's states, whose keys and values an encoder-decoder cache keeps."""

    reports = "cross_attentions"

    def __init__(self, config: GPT2BConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx, config.cross_attention_hidden_size or config.hidden_size)

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        encoder_states: Tensor,
        mask: Mask,
        cache: Cache | None = None,
        norm: nn.Module | None = None,
        residual: Tensor | None = None,
        record: Record | None = None,
    ) -> Tensor:
        query = self._heads(project(hidden_states, self.q_proj, norm=norm)[0], self.q_norm)
        if isinstance(cache, EncoderDecoderCache) and cache.is_updated.get(self.layer_idx):
            layer = cache.cross_attention_cache.layers[self.layer_idx]
            key, value = layer.keys, layer.values
        else:
            key, value = project(encoder_states, self.k_proj, self.v_proj)
            key, value = self._heads(key, self.k_norm), self._heads(value)
            if isinstance(cache, EncoderDecoderCache):
                layers = cache.cross_attention_cache.layers
                if self.layer_idx < len(layers) and layers[self.layer_idx].is_sliding:  # made to match self-attention
                    layers[self.layer_idx] = DynamicLayer()
                cache.cross_attention_cache.update(key, value, self.layer_idx)
                cache.is_updated[self.layer_idx] = True
        output = self._attend(query, mask.trim(key), mask.trim(value), mask, record)
        return project(output.flatten(2), self.o_proj, residual=residual)[0]
