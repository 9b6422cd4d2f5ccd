"""What the models return, and what a block reports on the way."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions, CausalLMOutputWithCrossAttentions


class Record:
    """Filled in by one block. Transformers collects these through permanent hooks, which would shut the kernels out."""

    def __init__(self, wants_attentions: bool) -> None:
        self.wants_attentions = wants_attentions
        self.attentions: Tensor | None = None
        self.cross_attentions: Tensor | None = None
        self.router_logits: Tensor | None = None


def gather(records: list[Record], name: str) -> tuple[Tensor, ...] | None:
    values = [getattr(record, name) for record in records]
    return tuple(value for value in values if value is not None) or None


def chosen_states(request: bool | int | Sequence[int], count: int) -> set[int] | None:
    """Which of `count` hidden states `output_hidden_states` asks for: all, none, or some by index."""
    if isinstance(request, bool | None):
        return set(range(count)) if request else None
    return {index % count for index in ([request] if isinstance(request, int) else request) if -count <= index < count}


@dataclass
class GPT2BModelOutput(BaseModelOutputWithPastAndCrossAttentions):
    router_logits: tuple[Tensor, ...] | None = None  # per layer, [batch * tokens, experts]


@dataclass
class GPT2BCausalLMOutput(CausalLMOutputWithCrossAttentions):
    router_logits: tuple[Tensor, ...] | None = None
    aux_loss: Tensor | None = None  # the balance loss, before `router_aux_loss_coef`
