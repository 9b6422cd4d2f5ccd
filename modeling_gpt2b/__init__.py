"""GPT-2B as a Transformers plugin. Importing it registers the model type "gpt2b" with the Auto classes."""

from .configuration_gpt2b import GPT2BConfig
from .modeling_gpt2b import (
    GPT2BForCausalLM,
    GPT2BForSequenceClassification,
    GPT2BForTokenClassification,
    GPT2BModel,
    GPT2BPreTrainedModel,
)
from .moe import router_statistics
from .quantization import GPT2BQuantizationConfig

__all__ = [
    "GPT2BConfig",
    "GPT2BForCausalLM",
    "GPT2BForSequenceClassification",
    "GPT2BForTokenClassification",
    "GPT2BModel",
    "GPT2BPreTrainedModel",
    "GPT2BQuantizationConfig",
    "router_statistics",
]
