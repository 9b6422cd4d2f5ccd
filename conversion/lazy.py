"""A model as a config and tensors that are read only when asked for. Every step of a conversion maps one to another."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

import modeling_gpt2b
from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.provenance import Step

LazyTensor = Callable[[], Tensor]
Weights = dict[str, LazyTensor]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class LazyModel:
    """A GPT-2B model. Weights have the names that its files give them, and a tied head is left out."""

    config: GPT2BConfig
    weights: Weights
    steps: list[Step] = field(default_factory=list)


def model_class(config: GPT2BConfig) -> type[PreTrainedModel]:
    """The class that a config was saved from; the language model, if it does not say."""
    name = (config.architectures or ["GPT2BForCausalLM"])[0]
    if not hasattr(modeling_gpt2b, name):
        raise ValueError(f"{name} is not one of this package's classes, so its weights cannot be checked.")
    return getattr(modeling_gpt2b, name)


def stored_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """A model's tensors as `save_pretrained` would store them."""
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        tensors.pop(HEAD, None)
    return tensors


def stored_shapes(config: GPT2BConfig) -> dict[str, torch.Size]:
    """The name and shape of every tensor that a checkpoint with this config holds."""
    with torch.device("meta"):
        model = model_class(config)(copy.deepcopy(config))
    return {name: tensor.shape for name, tensor in stored_tensors(model).items()}


def with_fields(config: GPT2BConfig, **fields: Any) -> GPT2BConfig:
    """A validated copy of a config, with some fields replaced."""
    return GPT2BConfig.from_dict(config.to_dict() | fields)


def then(read: LazyTensor, change: Callable[..., Tensor], *arguments: Any) -> LazyTensor:
    """The lazy form of `change(tensor, *arguments)`."""
    return lambda: change(read(), *arguments)


def finite(tensor: Tensor, name: str) -> Tensor:
    """The tensor itself, once it is known to hold no NaN or Inf."""
    if tensor.is_floating_point() and tensor.numel():
        # The extremes show both, without a second tensor of this size. fp8 has no kernel for them.
        extremes = torch.aminmax(tensor.bfloat16() if tensor.element_size() == 1 else tensor)
        if not all(extreme.isfinite() for extreme in extremes):
            dtype = str(tensor.dtype).removeprefix("torch.")
            remedy = " If the source is sound, it overflows float16: use bfloat16." if dtype == "float16" else ""
            raise ValueError(f"{name} holds NaN or Inf as {dtype}. Use a checkpoint from before they appeared.{remedy}")
    return tensor
