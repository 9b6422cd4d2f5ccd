"""Getting a model's weights ready for training, and back from a checkpoint."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file, logging

from ..configuration_gpt2b import GPT2BConfig
from ..modeling_gpt2b import GPT2BForCausalLM
from .optimizers import local

logger = logging.get_logger("transformers.gpt2b")


def without_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config")


def is_pretrained(model: Any) -> bool:
    history = getattr(without_adapter(model), "_history", None)
    if history is None:
        return bool(getattr(model, "name_or_path", ""))
    return any(step["event"] not in ("initialized", "edited") for step in history.steps + history.training)


def set_dtypes(model: Any, bf16_weights: bool) -> None:
    """A plain update of half-precision weights rounds most of itself away, so what is trained is fp32 by default."""
    adapted = has_adapter(model)
    if bf16_weights and not adapted:  # a cast names the dtype, or `train()` would widen the weights again
        model.to(torch.bfloat16)
    elif not adapted and model.dtype in (torch.bfloat16, torch.float16):
        logger.warning(
            f"GPT2BTrainer keeps float32 master weights, so these are cast from {model.dtype}. To train and save "
            "bfloat16 weights, set `bf16_weights=True`."
        )
    for weight in model.parameters():
        if type(weight) is not torch.nn.Parameter or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            continue
        if adapted and not weight.requires_grad:
            dtype = torch.bfloat16 if bf16_weights else weight.dtype
        else:
            dtype = torch.bfloat16 if bf16_weights and not adapted else torch.float32
        weight.data = weight.data.to(dtype).contiguous()


def load_base(name: str, config: GPT2BConfig, dtype: torch.dtype) -> Any:
    """`from_pretrained`, which would hold all of an fp32 file in memory beside the bf16 weights it makes of it."""
    if dtype == torch.float32 or config.dtype != torch.float32:
        return GPT2BForCausalLM.from_pretrained(name, config=config, dtype=dtype)
    model = GPT2BForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)  # mapped, and not yet read
    weights, folder = dict(model.named_parameters()), Path(cached_file(name, "config.json")).parent
    for path in list(folder.glob("model.safetensors")) or folder.glob("model-*-of-*.safetensors"):
        with safe_open(path, "pt", backend="pread") as file:
            for key in weights.keys() & file.keys():
                weights[key].data = file.get_tensor(key).to(dtype)
    return model.to(dtype)


def add_lora(model: Any, rank: int) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise ImportError("LoRA needs PEFT: pip install peft") from None
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, task_type="CAUSAL_LM"))


@torch.no_grad()
def merge_adapter(model: Any) -> Any:
    """Rounding to the nearest bf16 value would erase every small change, and a float32 model may not fit."""
    from peft.tuners.lora import LoraLayer

    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            half = [weight for weight in layer.get_base_layer().parameters() if weight.dtype == torch.bfloat16]
            for weight in half:
                weight.data = weight.data.float()
            layer.merge()
            for weight in half:
                weight.data = _round_stochastically(weight.data)
    return model.unload()


def _round_stochastically(values: Tensor) -> Tensor:
    bits = values.view(torch.int32)
    return bits.add_(torch.randint_like(bits, 2**16)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


@torch.no_grad()
def load_weights(model: Any, folder: Path, scatter: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Copy a checkpoint's weights into `model`. `Trainer`'s own loading passes over any that are missing."""
    for weight, stored in _beside_stored(model, folder):
        weight.copy_(scatter(stored, weight))


@torch.no_grad()
def holds_weights(model: Any, folder: Path, scatter: Callable[[Tensor, Tensor], Tensor]) -> bool:
    """Whether loading the checkpoint would leave this process's part of `model` as it is."""
    pairs = _beside_stored(model, folder)
    return all(torch.equal(local(weight), local(scatter(stored, weight)).to(weight.dtype)) for weight, stored in pairs)


def _beside_stored(model: Any, folder: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """Each weight that a checkpoint holds, with its stored value."""
    if has_adapter(model):
        from peft import get_peft_model_state_dict

        # PEFT renames numbers in the weights' places. Given sharded weights, it would return copies of them.
        own = model.state_dict(keep_vars=True)
        numbers, values = {name: torch.tensor([number]) for number, name in enumerate(own)}, list(own.values())
        renamed = get_peft_model_state_dict(model, numbers, save_embedding_layers=False)
        weights = {name: values[int(number)] for name, number in renamed.items()}
        stored = load_file(folder / "adapter_model.safetensors")
    else:
        weights = dict(model.named_parameters())
        stored = type(model).from_pretrained(folder, dtype=model.dtype).state_dict()
    for name, weight in weights.items():
        yield weight, stored.pop(name)
