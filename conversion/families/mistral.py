"""Mistral: Llama without biases, and with one sliding window for all layers or for none."""

from dataclasses import replace
from typing import Any

from modeling_gpt2b import GPT2BConfig

from ..family import Fields
from .llama import FIELDS, LLAMA


def _read_window(theirs: Any) -> Fields:
    if theirs.sliding_window is None:
        return {}
    return {"sliding_window": theirs.sliding_window, "layer_types": ["sliding_attention"] * theirs.num_hidden_layers}


def write_window(ours: GPT2BConfig) -> Fields:
    return {"sliding_window": ours.sliding_window if "sliding_attention" in ours.layer_types else None}


MISTRAL = replace(
    LLAMA, name="mistral", architecture="MistralForCausalLM", fields=FIELDS, read=_read_window, write=write_window
)
