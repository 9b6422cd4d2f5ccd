"""Half-precision weights become float32 when training begins, unless the user chose their dtype.

A checkpoint loads in the dtype that it was stored in, which suits inference. But bfloat16 has 8 significant bits, so
an optimizer's update is mostly rounded away. Each cast here is in place, so an optimizer keeps its parameters.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Base
else:
    Base = object

logger = logging.get_logger("transformers.gpt2b")
_HALF = (torch.bfloat16, torch.float16)


class MasterWeightsMixin(Base):
    _dtype_is_inherited = False  # from a checkpoint or its config, and not chosen

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(*args, **kwargs)
        (loaded[0] if isinstance(loaded, tuple) else loaded)._note_dtype_arguments(kwargs)
        return loaded

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> Any:
        stored = config.dtype
        model = super()._from_config(config, **kwargs)
        if stored is not None:  # else the dtype is PyTorch's default, which the user has set
            model._note_dtype_arguments(kwargs)
        return model

    def _note_dtype_arguments(self, arguments: Mapping[str, Any]) -> None:
        is_inherited = all(arguments.get(name) in (None, "auto") for name in ("dtype", "torch_dtype"))
        for module in self.modules():
            if isinstance(module, MasterWeightsMixin):  # the base model can be trained by itself
                module._dtype_is_inherited = is_inherited

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Every cast passes here, a wrapper's too. A cast names a dtype, even the one that the weights have."""
        if self._dtype_is_inherited and fn(torch.empty(0, device="cpu", dtype=torch.float32)).dtype != torch.float32:
            self._dtype_is_inherited = False
        return super()._apply(fn, *args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        if mode:
            self._upcast_for_training()
        return super().train(mode)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """A resumed run loads its float32 weights before it calls `train()`, and must not have them rounded."""
        if {getattr(tensor, "dtype", None) for tensor in state_dict.values()} == {torch.float32}:
            self._upcast_for_training()
        return super().load_state_dict(state_dict, *args, **kwargs)

    @cached_property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DistributedDataParallel reads this just before it fixes the dtype. Without it, `train()` would refuse."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._upcast_for_training()
        return []

    def _upcast_for_training(self) -> None:
        if not self._dtype_is_inherited:
            return
        # DeepSpeed, which marks its parameters with `ds_id`, keeps float32 copies by itself.
        half = [weight for weight in self.parameters() if weight.dtype in _HALF and not hasattr(weight, "ds_id")]
        if not (trained := [weight for weight in half if weight.requires_grad]):
            return
        stored = trained[0].dtype
        if any(map(_is_sharded, half)) or _is_replicated(trained[0]):
            raise ValueError(
                f"The weights are {stored}, as their checkpoint was, and most updates would be rounded away. They are "
                "already sharded or wrapped for several processes, so it is too late to cast them. Load the model "
                f"with `dtype=torch.float32`, or with `dtype={stored}` to train it as it is."
            )
        logger.warning(
            f"For training, the weights are cast from {stored} to float32, since most updates would be rounded away. "
            f"`bf16=True` keeps the speed of half precision. To train them as they are, load with `dtype={stored}`."
        )
        for tensor in (*half, *(buffer for buffer in self.buffers() if buffer.dtype in _HALF)):
            gradient, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.float()
            tensor.grad = None if gradient is None else gradient.float()
        self.config.dtype = torch.float32
        self._note_dtype_arguments({"dtype": torch.float32})


def _is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "device_mesh") or hasattr(weight, "_fsdp_flattened")


def _is_replicated(weight: nn.Parameter) -> bool:
    """Whether DistributedDataParallel holds the node that accumulates the gradient. A cast would replace that node.

    A node that nobody holds is made anew on each request, and so forgets its metadata.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    torch.autograd.graph.get_gradient_edge(weight).node.metadata["is_held"] = True  # type: ignore[index]
    return torch.autograd.graph.get_gradient_edge(weight).node.metadata.pop("is_held", False)  # type: ignore[attr-defined]
