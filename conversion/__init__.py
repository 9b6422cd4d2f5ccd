"""Checkpoints in and out of GPT-2B, and surgery on them."""

from .pipeline import TARGETS, Conversion, convert
from .surgery import extend_context, pool_key_value_heads, upcycle_to_experts

__all__ = ["TARGETS", "Conversion", "convert", "extend_context", "pool_key_value_heads", "upcycle_to_experts"]
