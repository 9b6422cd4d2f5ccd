"""The tables that describe another architecture's checkpoints. One description serves import and export."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from modeling_gpt2b import GPT2BConfig

from .lazy import Weights
from .reading import Checkpoint

Fields = dict[str, Any]


@dataclass(frozen=True)
class Module:
    """Where their checkpoint keeps a module's weight and bias. `{}` stands for the layer's number."""

    theirs: str
    ours: str | tuple[str, ...]  # several are stacked by rows in theirs
    transposed: bool = False  # their weight is [in, out]
    by_head: bool = False  # the stacking is within each head
    unused_rows: int = 0  # their table starts with rows that are never read

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.ours,) if isinstance(self.ours, str) else self.ours

    def their_shape(self, ours: torch.Size) -> tuple[int, ...]:
        shape = (ours[0] * len(self.parts) + self.unused_rows, *ours[1:])
        return shape[::-1] if self.transposed else shape

    def split(self, theirs: Tensor, part: int, heads: int) -> Tensor:
        rows = (theirs.t() if self.transposed else theirs)[self.unused_rows :]
        return rows.unflatten(0, (heads if self.by_head else 1, len(self.parts), -1))[:, part].flatten(0, 1)

    def join(self, ours: list[Tensor], heads: int) -> Tensor:
        rows = ours[0]
        if len(ours) > 1:
            rows = torch.stack([part.unflatten(0, (heads if self.by_head else 1, -1)) for part in ours], 1).flatten(
                0, 2
            )
        if self.unused_rows:
            rows = torch.cat([rows.new_zeros(self.unused_rows, *rows.shape[1:]), rows])
        return rows.t() if self.transposed else rows


@dataclass(frozen=True)
class Family:
    """One architecture. Fields and modules that are not listed have the same name on both sides."""

    name: str  # Transformers' model_type
    architecture: str
    fields: Mapping[str, str]  # our config field -> theirs
    fixed: Mapping[str, Any]  # our fields that the architecture decides
    modules: tuple[Module, ...] = ()
    prefix: str = "model."  # which a checkpoint of the bare decoder lacks
    required: Mapping[str, Any] = field(default_factory=dict)  # their fields, of which we have this value only
    training_only: tuple[str, ...] = ()  # their fields that have no counterpart, and leave outputs alone
    read: Callable[[Any], Fields] = lambda theirs: {}  # our fields that take more than a renaming
    write: Callable[[GPT2BConfig], Fields] = lambda ours: {}  # and theirs
    # For tensors that take more than a table.
    before_import: Callable[[Checkpoint, GPT2BConfig], None] = lambda checkpoint, ours: None
    after_export: Callable[[Weights, GPT2BConfig], Weights] = lambda weights, ours: weights


def same_names(*fields: str) -> dict[str, str]:
    """Entries of `Family.fields` for fields that both sides call the same."""
    return {name: name for name in fields}


def layer_modules(their_layer: str, names: Mapping[str, str | tuple[str, ...]], **layout: Any) -> tuple[Module, ...]:
    """Modules inside a block, from their names there to ours."""
    return tuple(
        Module(
            f"{their_layer}.{{}}.{theirs}",
            tuple(f"model.layers.{{}}.{part}" for part in ((ours,) if isinstance(ours, str) else ours)),
            **layout,
        )
        for theirs, ours in names.items()
    )


QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
BIASES = ("attention_bias", "attention_output_bias", "mlp_bias", "norm_bias")
