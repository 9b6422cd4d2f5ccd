"""Running inside a serving engine: Transformers' continuous batching, or vLLM.

An engine lays many requests end to end, keeps their keys itself and brings its own attention function. That function
knows causality and a window and no more, so a model that needs more is refused.
"""

from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import Cache

from .configuration_gpt2b import GPT2BConfig
from .layout import ready_masks
from .masks import Pattern
from .positions import LENGTH_DEPENDENT_ROPE
from .versions import MODEL_UPDATES_PAGED_CACHE


class EngineCall(NamedTuple):
    """Takes the place of a `Mask`."""

    dense: Tensor | None
    paged_cache: Any
    kwargs: dict[str, Any]

    def read_cache(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The keys, the values and the keywords for the engine's attention function."""
        kwargs = dict(self.kwargs)  # the cache writes this layer's lengths into it
        if self.paged_cache is not None and MODEL_UPDATES_PAGED_CACHE:
            key, value = self.paged_cache.update(key, value, layer, kwargs=kwargs)
        return key, value, kwargs


def engine_calls(
    config: GPT2BConfig, cache: Any, attention_mask: Any, kwargs: dict[str, Any]
) -> dict[str, EngineCall] | None:
    """One for each kind of layer, or None where no engine is calling."""
    cache = kwargs.get("cache", cache)
    is_paged = hasattr(cache, "update") and not isinstance(cache, Cache)
    if not is_paged and config._attn_implementation != "vllm":
        return None
    _check_servable(config, is_paged)
    masks = ready_masks(attention_mask, config.layer_types)
    return {
        kind: EngineCall(masks.get(kind), cache, {**kwargs, "sliding_window": Pattern.of(config, kind).window})
        for kind in dict.fromkeys(config.layer_types)
    }


def _check_servable(config: GPT2BConfig, is_paged: bool) -> None:
    lacking = {
        "position_embedding_type": config.position_scheme.bias is not None,
        "layer_types": not all(Pattern.of(config, kind).is_banded for kind in config.layer_types),
        "rope_parameters": config.position_embedding_type == "rope"
        and config.rope_parameters["rope_type"] in LENGTH_DEPENDENT_ROPE,
        "num_experts": config.num_experts is not None and not is_paged,  # vLLM swaps in experts of its own
    }
    for name, is_lacking in lacking.items():
        if is_lacking:
            raise ValueError(
                f"{'Continuous batching' if is_paged else 'vLLM'} cannot run `{name}`={getattr(config, name)!r}. "
                "Use `generate()`, `gpt2b serve`, or an export from `gpt2b convert --to`."
            )
