"""Qwen2: Llama with biases on q, k and v, and a sliding window in chosen layers."""

from dataclasses import replace

from modeling_gpt2b import GPT2BConfig

from ..family import Fields, same_names
from .llama import FIELDS, FIXED, LLAMA
from .mistral import write_window


def _write_window(ours: GPT2BConfig) -> Fields:
    return {**write_window(ours), "use_sliding_window": "sliding_attention" in ours.layer_types}


QWEN2 = replace(
    LLAMA,
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    fields=FIELDS | same_names("layer_types", "sliding_window"),
    fixed=FIXED | {"attention_bias": True},
    write=_write_window,
)
