"""When a recorded decoding step, on any device, does all that calling the model would."""

from itertools import filterfalse
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from .backends import has_decoding_kernel
from .cache import GrowingLayer
from .kernel_checks import expert_matmul, inference_matmul
from .ops import is_unhooked

ADAPTER_MODULES = ("peft.tuners.lora.layer",)
_KNOWN_MODULES = (__name__.rpartition(".")[0] + ".", "torch.nn.modules.", "transformers.activations", *ADAPTER_MODULES)
_CONTAINERS = (dict, list, set)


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
        all(is_unhooked(module) and not module.training for module in model.modules())
        and all(map(_is_known, {type(module) for module in model.modules()}))
        and all(type(weight) is nn.Parameter and weight.device == device for weight in model.parameters())
        and has_decoding_kernel(device, model.dtype, model.config.head_dim)
    )


def _is_known(kind: type[nn.Module]) -> bool:
    """Whether the class is ours or a library's, with no `forward` patched in from elsewhere."""
    return all(str(getattr(part, "__module__", "")).startswith(_KNOWN_MODULES) for part in (kind, kind.forward))


class ModelChanged(Exception):
    """Raised in place of logits from a recording that no longer matches the model."""


class Snapshot:
    """All that a recording takes for granted: each module's class, attributes, hooks and tensors.

    It also keeps the weights' memory alive, since another thread may cast the model while a step is running.
    """

    def __init__(self, model: Any) -> None:
        self.modules = list(model.modules())
        self.classes = list({type(module) for module in self.modules})
        held = (
            tensor
            for module in self.modules
            for part in (module._parameters, module._buffers)
            for tensor in part.values()
        )
        self.tensors = [tensor for tensor in held if tensor is not None]
        self.versioned = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self.storages = [tensor.untyped_storage() for tensor in self.tensors]
        containers = [vars(each) for each in (model.config, *self.modules)]
        containers += [value for each in containers for value in each.values() if isinstance(value, _CONTAINERS)]
        containers += [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
        self.empty, self.filled = list(filterfalse(None, containers)), list(filter(None, containers))  # most are empty
        self.contents, self.facts = [container.copy() for container in self.filled], self._facts()

    def _facts(self) -> list[list[Any]]:
        return [
            list(map(type, self.modules)),
            [kind.forward for kind in self.classes],
            list(map(Tensor.data_ptr, self.tensors)),
            [tensor._version for tensor in self.versioned],
        ]

    def is_current(self) -> bool:
        """Containers compare their items by identity first, so this is quick where nothing has changed."""
        try:
            return not any(self.empty) and self.filled == self.contents and self._facts() == self.facts
        except (RuntimeError, ValueError):  # Two tensors or arrays were compared, so one has been replaced.
            return False
