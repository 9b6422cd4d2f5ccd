"""The only file that knows how Transformers versions differ."""

import inspect
from dataclasses import fields
from typing import Any

from transformers.cache_utils import Cache
from transformers.generation.continuous_batching import PagedAttentionCache
from transformers.modeling_outputs import CausalLMOutputWithPast

# Later releases renamed `past_key_values` to `cache`. In earlier ones `cache` is the paged cache.
CACHE_NAME = "cache" if any(field.name == "cache" for field in fields(CausalLMOutputWithPast)) else "past_key_values"
# Later releases have the model update the paged cache. In earlier ones, the attention function does.
MODEL_UPDATES_PAGED_CACHE = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters


def take_cache(past_key_values: Cache | None, kwargs: dict[str, Any]) -> Cache | None:
    """Return the cache that the caller gave under either name, and remove it from `kwargs`."""
    renamed = kwargs.pop(CACHE_NAME, None)
    if renamed is not None and past_key_values is not None and renamed is not past_key_values:
        raise ValueError("`cache` and `past_key_values` name the same argument: pass only one of them.")
    return past_key_values if renamed is None else renamed


def cache_field(cache: Cache | None) -> dict[str, Any]:
    """The keyword that puts `cache` into one of Transformers' output classes."""
    return {CACHE_NAME: cache}
