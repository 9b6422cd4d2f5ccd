"""Qwen3: Qwen2 with a norm on queries and keys, and with Llama's choice of biases in attention."""

from dataclasses import replace

from .llama import ATTENTION_BIASES, FIXED
from .qwen2 import QWEN2

QWEN3 = replace(
    QWEN2,
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    fields={**QWEN2.fields, **ATTENTION_BIASES},
    fixed=FIXED | {"qk_norm": True},
)
