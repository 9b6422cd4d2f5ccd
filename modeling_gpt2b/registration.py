"""Adds GPT-2B to Transformers' and PEFT's registries. The modeling file runs it, so remote code registers too."""

from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    cache_utils,
    masking_utils,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .configuration_gpt2b import LAYER_TYPES, GPT2BConfig
from .quantization import register as register_quantization

LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def register(base: type, causal_lm: type, sequence_classifier: type, token_classifier: type) -> None:
    """Safe to repeat: the installed package and a copy from the Hub can share a process."""
    is_remote_code = __name__.startswith("transformers_modules.")
    if not (is_remote_code and GPT2BConfig.model_type in CONFIG_MAPPING):
        AutoConfig.register(GPT2BConfig.model_type, GPT2BConfig, exist_ok=True)
    AutoModel.register(GPT2BConfig, base, exist_ok=True)
    AutoModelForCausalLM.register(GPT2BConfig, causal_lm, exist_ok=True)
    AutoModelForSequenceClassification.register(GPT2BConfig, sequence_classifier, exist_ok=True)
    AutoModelForTokenClassification.register(GPT2BConfig, token_classifier, exist_ok=True)

    register_quantization()

    # With label smoothing, `Trainer` shifts the labels only for the classes named here.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[GPT2BConfig.model_type] = causal_lm.__name__

    for kind in LAYER_TYPES:
        cache_utils.DYNAMIC_LAYER_TYPE_MAPPING.setdefault(kind, cache_utils.DynamicLayer)
        cache_utils.STATIC_LAYER_TYPE_MAPPING.setdefault(kind, cache_utils.StaticLayer)
        masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING.setdefault(kind, masking_utils.create_causal_mask)

    try:
        from peft.utils import constants
    except ImportError:
        return
    constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(GPT2BConfig.model_type, LORA_TARGETS)
    # The modules have Llama's names, so its defaults serve PEFT's other methods.
    for name, targets in vars(constants).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and "llama" in targets:
            targets.setdefault(GPT2BConfig.model_type, targets["llama"])
