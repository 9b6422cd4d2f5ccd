"""When a recorded decoding step, on any device, does all that calling the model would."""

from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from .backends import has_decoding_kernel
from .cache import GrowingLayer
from .kernel_checks import expert_matmul, inference_matmul
from .ops import is_unhooked

ADAPTER_MODULES = ("peft.tuners.lora.layer",)
_KNOWN_MODULES = (__name__.rpartition(".")[0] + ".", "torch.nn.modules.", "transformers.activations", *ADAPTER_MODULES)


def is_replayable(model: Any, cache: Cache, mask: Tensor | None) -> bool:
    """No hook, no branch on a value, and one device."""
    device, rotary = model.device, model.model.rotary_emb
    if model.config._attn_implementation not in ("sdpa", "flash_attention_2"):
        return False
    if device in inference_matmul.failed | expert_matmul.failed:  # It would keep every weight dequantized.
        return False
    if (rotary is not None and rotary.depends_on_length) or getattr(cache, "holds_packed_documents", False):
        return False
    if cache.offloading or any(
        type(layer) not in (DynamicLayer, GrowingLayer, DynamicSlidingWindowLayer) for layer in cache.layers
    ):
        return False
    # A ring forgets keys that padding in between keeps in the window.
    if "sliding_attention" in model.config.layer_types and mask is not None and (mask[:, 1:] < mask[:, :-1]).any():
        return False
    return (
        all(
            is_unhooked(module) and not module.training and type(module).__module__.startswith(_KNOWN_MODULES)
            for module in model.modules()
        )
        and all(type(weight) is nn.Parameter and weight.device == device for weight in model.parameters())
        and has_decoding_kernel(device, model.dtype, model.config.head_dim)
    )
