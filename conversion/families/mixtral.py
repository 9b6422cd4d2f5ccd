"""Mixtral: Mistral with a mixture of experts. Its files hold each expert's matrices apart, and ours stack them."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from modeling_gpt2b import GPT2BConfig

from ..family import layer_modules, same_names
from ..lazy import LazyTensor, Weights
from ..reading import Checkpoint
from .mistral import MISTRAL

# Our stack -> the matrices that make up each expert's rows in it.
_STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def _stacks(config: GPT2BConfig) -> dict[str, list[str]]:
    return {
        f"model.layers.{layer}.mlp.experts.{stack}": [
            f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight"
            for expert in range(config.num_experts or 0)
            for matrix in matrices
        ]
        for layer in range(config.num_hidden_layers)
        for stack, matrices in _STACKS.items()
    }


def _stack_experts(checkpoint: Checkpoint, config: GPT2BConfig) -> None:
    def stacked(reads: list[LazyTensor], shape: torch.Size) -> Tensor:
        return torch.cat([read() for read in reads]).view(shape)

    for stack, names in _stacks(config).items():
        shapes = [checkpoint.shapes.get(name) for name in names]
        if not any(shapes):
            continue  # a state_dict has them stacked already
        for name, shape in zip(names, shapes, strict=True):
            if shape is None or shape != max(shapes, key=shapes.count):
                raise ValueError(f"{name} is missing, or differs in shape from the other experts' matrices.")
        rows, columns = checkpoint.shapes[names[0]]
        checkpoint.shapes[stack] = shape = torch.Size(
            [config.num_experts or 0, rows * len(_STACKS[stack.split(".")[-1]]), columns]
        )
        checkpoint.weights[stack] = partial(stacked, [checkpoint.weights.pop(name) for name in names], shape)


def _part_experts(weights: Weights, config: GPT2BConfig) -> Weights:
    read_once: Callable[[str], Tensor] = lru_cache(maxsize=1)(lambda stack: weights[stack]())

    def matrix(stack: str, index: int, count: int) -> Tensor:
        return read_once(stack).flatten(0, 1).chunk(count)[index]

    stacks = _stacks(config)
    parted: Weights = {name: read for name, read in weights.items() if name not in stacks}
    for stack, names in stacks.items():
        parted |= {name: partial(matrix, stack, index, len(names)) for index, name in enumerate(names)}
    return parted


MIXTRAL = replace(
    MISTRAL,
    name="mixtral",
    architecture="MixtralForCausalLM",
    fields={
        **MISTRAL.fields,
        **same_names("num_experts_per_tok", "router_aux_loss_coef"),
        "num_experts": "num_local_experts",
    },
    training_only=("router_jitter_noise",),
    modules=layer_modules("model.layers", {"block_sparse_moe.gate": "mlp.gate"}),
    before_import=_stack_experts,
    after_export=_part_experts,
)
