"""Changing a trained model's shape: a longer context, fewer key and value heads, or experts in place of the MLP."""

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.provenance import checksums_of

from .lazy import LazyModel, LazyTensor, Weights, stored_shapes, stored_tensors, then, with_fields


def extend_context(model: PreTrainedModel, length: int, rope_type: str | None = None) -> PreTrainedModel:
    """A copy of the model that takes `length` tokens. Fine-tune it at that length afterwards.

    Learned positions are interpolated. RoPE is scaled by `rope_type`: "yarn" (the default) or "linear".
    """
    return _operate(model, partial(with_context, length=length, rope_type=rope_type))


def pool_key_value_heads(model: PreTrainedModel, num_key_value_heads: int) -> PreTrainedModel:
    """A copy of the model whose key and value heads are the means of neighbouring ones. Fine-tune it afterwards."""
    return _operate(model, partial(with_key_value_heads, heads=num_key_value_heads))


def upcycle_to_experts(model: PreTrainedModel, num_experts: int, num_experts_per_tok: int = 2) -> PreTrainedModel:
    """A mixture of experts that starts with a dense model's outputs: each expert is a copy of its layer's MLP."""
    return _operate(model, partial(with_experts, experts=num_experts, per_token=num_experts_per_tok))


def with_context(model: LazyModel, length: int, rope_type: str | None = None) -> LazyModel:
    config, old = model.config, model.config.max_position_embeddings
    if length <= old:
        raise ValueError(f"The context is {old} tokens already, so it cannot be extended to {length}.")
    fields: dict[str, Any] = {"max_position_embeddings": length}
    if config.position_embedding_type == "rope":
        fields["rope_parameters"] = _scaled_rope(config.rope_parameters, old, length, rope_type)
    elif rope_type:
        raise ValueError(f"rope_type needs RoPE, but position_embedding_type is {config.position_embedding_type!r}.")
    weights = _changed(model.weights, r"embed_positions\.weight", _interpolated, length)
    note = f"Context extended from {old} to {length} tokens."
    return _edited(model, with_fields(config, **fields), weights, note)


def with_key_value_heads(model: LazyModel, heads: int) -> LazyModel:
    old = model.config.num_key_value_heads
    if not 0 < heads < old or old % heads:
        allowed = [count for count in range(1, old) if old % count == 0]
        raise ValueError(f"{old} key and value heads cannot be pooled into {heads}. The possible counts are {allowed}.")
    weights = _changed(model.weights, r"\.[kv]_proj\.", _pooled, heads, model.config.head_dim)
    note = f"Key and value heads pooled from {old} to {heads}."
    return _edited(model, with_fields(model.config, num_key_value_heads=heads), weights, note)


def with_experts(model: LazyModel, experts: int, per_token: int = 2) -> LazyModel:
    if model.config.num_experts is not None:
        raise ValueError(f"The model has num_experts={model.config.num_experts} already. Start from a dense one.")
    config = with_fields(model.config, num_experts=experts, num_experts_per_tok=per_token)
    weights: Weights = {}
    for seed, (name, shape) in enumerate(stored_shapes(config).items()):
        if expert := re.fullmatch(r"(?P<mlp>.*)\.experts\.(?P<parts>\w+)_proj(?P<bias>_bias)?", name):
            kind = "bias" if expert["bias"] else "weight"
            dense = [model.weights[f"{expert['mlp']}.{part}_proj.{kind}"] for part in expert["parts"].split("_")]
            weights[name] = partial(_copies, dense, shape)
        elif name in model.weights:
            weights[name] = model.weights[name]
        else:
            weights[name] = partial(_router, shape, config, seed)
    return _edited(model, config, weights, f"Each MLP copied into {experts} experts, with a new router.")


def _scaled_rope(rope: dict[str, Any], old: int, length: int, rope_type: str | None) -> dict[str, Any]:
    if rope_type not in (None, "yarn", "linear"):
        raise ValueError(f"rope_type is {rope_type!r}, but it must be 'yarn' or 'linear'.")
    present = rope.get("rope_type", "default")
    if present == "default":
        rope = {**rope, "rope_type": rope_type or "yarn", "factor": 1.0}
        rope |= {} if rope_type == "linear" else {"original_max_position_embeddings": old}
    elif present not in ("yarn", "linear", "llama3") or rope_type not in (None, present):
        raise ValueError(f"RoPE is scaled already, with rope_type={present!r}. Edit rope_parameters in the config.")
    factor = rope.get("factor") or old / rope["original_max_position_embeddings"]
    return {**rope, "factor": factor * length / old}


def _interpolated(table: Tensor, length: int) -> Tensor:
    return F.interpolate(table.float().T[None], size=length, mode="linear", align_corners=True)[0].T.to(table.dtype)


def _pooled(rows: Tensor, heads: int, head_dim: int) -> Tensor:
    return rows.float().unflatten(0, (heads, -1, head_dim)).mean(1).flatten(0, 1).to(rows.dtype)


def _copies(parts: list[LazyTensor], shape: torch.Size) -> Tensor:
    return torch.cat([read() for read in parts]).expand(shape).contiguous()


def _router(shape: torch.Size, config: Any, seed: int) -> Tensor:
    # Random, because a router of zeros would send every token to the same experts.
    return (
        torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=config.dtype) * config.initializer_range
    )


def _changed(weights: Weights, pattern: str, change: Callable[..., Tensor], *arguments: Any) -> Weights:
    return weights | {
        name: then(read, change, *arguments) for name, read in weights.items() if re.search(pattern, name)
    }


def _edited(model: LazyModel, config: GPT2BConfig, weights: Weights, note: str) -> LazyModel:
    return replace(model, config=config, weights=weights, steps=[*model.steps, {"event": "edited", "note": note}])


def _operate(model: Any, operation: Callable[[LazyModel], LazyModel]) -> PreTrainedModel:
    """Apply an operation on checkpoints to a live model, which is left as it is."""
    tensors = stored_tensors(model)
    is_plain = model.config.model_type == "gpt2b" and tensors.keys() == stored_shapes(model.config).keys()
    if not is_plain or any(tensor.is_meta for tensor in tensors.values()):
        raise ValueError("Surgery needs a plain GPT-2B model: not quantized, offloaded or holding adapters.")
    weights: Weights = {name: tensor.clone for name, tensor in tensors.items()}
    edited = operation(LazyModel(model.config, weights, model.provenance()["steps"]))
    state = {name: read() for name, read in edited.weights.items()}
    prefix = "model." if model.base_model is model else ""
    checksums = checksums_of((prefix + name, tensor) for name, tensor in state.items())
    edited.config.provenance = {"steps": edited.steps, "checksums": checksums}
    result = type(model).from_pretrained(
        None,
        config=edited.config,
        state_dict=state,
        dtype=model.dtype,
        attn_implementation=model.config._attn_implementation,
    )
    if model.can_generate():
        result.generation_config = copy.deepcopy(model.generation_config)
    return result.to(model.device).train(model.training)
