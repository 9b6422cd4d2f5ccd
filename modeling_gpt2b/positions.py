"""The position schemes. Each acts in one of three places: on the embeddings, on queries and keys, or on the scores.

An entry in `SCHEMES`, at the end, is all that a new one needs. None of them keeps a buffer, which loading would leave
unfilled and `model.to(torch.bfloat16)` would round.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

RELATIVE_BUCKETS = 32
RELATIVE_REACH = 128
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def _frequencies(base: float, width: int, device: torch.device | str) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


class SinusoidalEmbedding(nn.Module):
    """Sines in the even dimensions and cosines in the odd ones."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.width = config.hidden_size

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions[..., None] * _frequencies(10000.0, self.width, positions.device)
        return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(-2)[..., : self.width]


class Rotation(NamedTuple):
    """RoPE's factors for each token, as [batch, 1, tokens, rotated dimensions / 2] in float32."""

    cos: Tensor
    sin: Tensor

    def apply(self, heads: Tensor) -> Tensor:
        """Turn dimension i with dimension i + half, as Llama and GPT-NeoX do. Any further dimensions pass through."""
        half = self.cos.shape[-1]
        first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        turned = (first * self.cos - second * self.sin, second * self.cos + first * self.sin)
        return torch.cat((turned[0].to(heads.dtype), turned[1].to(heads.dtype), rest), dim=-1)


class RotaryEmbedding(nn.Module):
    """RoPE, with Transformers' scaling types."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        self.rope_type = config.rope_parameters["rope_type"]
        self.depends_on_length = self.rope_type in LENGTH_DEPENDENT_ROPE
        with torch.device("cpu"):
            self.frequencies, self.gain = self._compute(length=None)

    def _compute(self, length: int | None) -> tuple[Tensor, float]:
        if self.rope_type == "default":
            return _frequencies(self.config.rope_parameters["rope_theta"], self.config.rotary_dim, "cpu"), 1.0
        return ROPE_INIT_FUNCTIONS[self.rope_type](self.config, seq_len=length)

    def forward(self, positions: Tensor) -> Rotation:
        if self.frequencies.device != positions.device:
            self.frequencies = self.frequencies.to(positions.device)
        frequencies, gain = self.frequencies, self.gain
        if self.depends_on_length:
            # Each row is scaled for its own length, so that a longer neighbour in the batch changes nothing.
            rows = [self._compute(last + 1)[0] for last in positions.amax(dim=1).tolist()]
            frequencies = torch.stack(rows).to(positions.device)[:, None, None]
        angles = positions[:, None, :, None] * frequencies
        return Rotation(angles.cos() * gain, angles.sin() * gain)


class ScoreBias:
    """What is added to attention scores: `formula(values, head, key position - query position)`.

    The first dimension of `values` is the head. The formula works element by element, so every back end can run it.
    """

    def __init__(self, values: Tensor, formula: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self.values, self.formula = values, formula

    def __call__(self, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """The bias of a head between a query position and a key position. The three broadcast."""
        return self.formula(self.values, head, key - query)

    @property
    def slopes(self) -> Tensor | None:
        """Set for ALiBi, the one bias that flash-attn knows."""
        return self.values if self.formula is linear_penalty else None

    def to(self, device: torch.device) -> "ScoreBias":
        return ScoreBias(self.values.to(device), self.formula)


def linear_penalty(slopes: Tensor, head: Tensor, offset: Tensor) -> Tensor:
    return -slopes[head] * offset.abs()


def look_up(table: Tensor, head: Tensor, offset: Tensor) -> Tensor:
    return table[head, offset.clamp(-RELATIVE_REACH, RELATIVE_REACH) + RELATIVE_REACH]


def alibi_bias(heads: int, device: torch.device) -> ScoreBias:
    """MPT's slopes: those of the next power of two, taking every second one first where some are left over."""
    padded = 2 ** math.ceil(math.log2(heads))
    slopes = 2.0 ** (torch.arange(1, padded + 1, dtype=torch.float32, device=device) * (-8 / padded))
    return ScoreBias(slopes if padded == heads else torch.cat((slopes[1::2], slopes[::2]))[:heads], linear_penalty)


def relative_bias(embedding: nn.Module, causal: bool, device: torch.device) -> ScoreBias:
    """T5's buckets: exact for near keys, logarithmic for far ones. An encoder gives half of them to later keys."""
    offset = torch.arange(-RELATIVE_REACH, RELATIVE_REACH + 1, device=device)
    buckets = RELATIVE_BUCKETS if causal else RELATIVE_BUCKETS // 2
    distance = (-offset).clamp(min=0) if causal else offset.abs()
    exact = buckets // 2
    spread = torch.log(distance.clamp(min=exact).float() / exact) / math.log(RELATIVE_REACH / exact)
    bucket = torch.where(
        distance < exact, distance, (exact + (spread * (buckets - exact)).long()).clamp(max=buckets - 1)
    )
    if not causal:
        bucket = bucket + (offset > 0) * buckets
    return ScoreBias(embedding(bucket).float().T.contiguous(), look_up)


Builder = Callable[[PreTrainedConfig], nn.Module]


class Scheme(NamedTuple):
    embedding: Builder | None = None  # gives what is added to the token embeddings
    rotation: Builder | None = None  # gives a `Rotation` for queries and keys
    bias: Callable[[PreTrainedConfig, Any, torch.device], ScoreBias] | None = None  # is handed `bias_weights`
    bias_weights: Builder | None = None
    scales_tokens: bool = False  # by the square root of the width
    is_limited: bool = False  # to `max_position_embeddings`


SCHEMES = {
    "learned": Scheme(lambda config: nn.Embedding(config.max_position_embeddings, config.hidden_size), is_limited=True),
    "sinusoidal": Scheme(SinusoidalEmbedding, scales_tokens=True),
    "rope": Scheme(rotation=RotaryEmbedding),
    "alibi": Scheme(bias=lambda config, _, device: alibi_bias(config.num_attention_heads, device)),
    "relative": Scheme(
        bias=lambda config, weights, device: relative_bias(weights, config.is_causal, device),
        bias_weights=lambda config: nn.Embedding(RELATIVE_BUCKETS, config.num_attention_heads),
    ),
    "none": Scheme(),
}
