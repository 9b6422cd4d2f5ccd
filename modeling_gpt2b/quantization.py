"""Quantization through Transformers: `from_pretrained(name, quantization_config=GPT2BQuantizationConfig("int4"))`."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from .quantization_formats import FORMAT_VERSION
from .quantization_layers import QuantizedEmbedding, QuantizedHead, QuantizedLinear, QuantizedMatrix
from .stored_files import check_format

METHOD = "gpt2b"
# Each format of the blocks' weights, with that of the embedding and the head, which suffer more from rounding.
FORMATS = {"int8": "int8", "int4": "int6", "fp8": "int8"}
_BLOCK_LINEAR = re.compile(r"(model\.)?layers\.\d+\.(self_attn|cross_attn|mlp)\.\w+_proj")


class GPT2BQuantizationConfig(QuantizationConfigMixin):
    """`format` is "int8", "int4" or "fp8"."""

    def __init__(self, format: str = "int8", format_version: int = FORMAT_VERSION, quant_method: str = METHOD) -> None:
        check_format("This model's quantization", format_version, FORMAT_VERSION)
        if format not in FORMATS:
            raise ValueError(f"The quantization `format` is {format!r}. Choose from {', '.join(FORMATS)}.")
        self.quant_method, self.format, self.format_version = METHOD, format, format_version

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        cls(format_version=config_dict.get("format_version", 1))  # first, since a later format may have other keys
        return super().from_dict(config_dict, *args, **kwargs)


def _replacement(module_name: str, shape: torch.Size, format: str) -> tuple[Any, str] | None:
    """The class that takes a module's place, and its format."""
    if _BLOCK_LINEAR.fullmatch(module_name):
        # Grouped keys and values are few, and each of their errors reaches several heads.
        grouped = module_name.endswith(("k_proj", "v_proj")) and shape[0] < shape[1]
        return QuantizedLinear, "int6" if grouped and format == "int4" else format
    kind = {"embed_tokens": QuantizedEmbedding, "lm_head": QuantizedHead}.get(module_name.removeprefix("model."))
    return None if kind is None else (kind, FORMATS[format])


def quantize_tensor(name: str, tensor: Tensor, format: str) -> dict[str, Tensor]:
    """What a quantized checkpoint holds in place of one tensor of a dense one. Many tensors stay as they are."""
    module_name, _, leaf = name.rpartition(".")
    if leaf != "weight" or (replacement := _replacement(module_name, tensor.shape, format)) is None:
        return {name: tensor}
    try:
        stored = replacement[0].quantize(tensor, replacement[1])
    except ValueError as error:
        raise ValueError(f"Cannot quantize {name}: {error}.") from error
    return {f"{module_name}.{part}": value for part, value in stored.items()}


class GPT2BQuantizer(HfQuantizer):
    """Swaps the leaves: before loading a quantized checkpoint, or after loading a dense one."""

    quantization_config: GPT2BQuantizationConfig

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if model.config.model_type != "gpt2b":
            raise ValueError(f"This quantizes GPT-2B, not {model.config.model_type}. Run `gpt2b convert` first.")
        if model.config.num_experts:
            logging.get_logger("transformers").warning("The experts' weights are not quantized, only the others.")
        if self.pre_quantized:
            self._swap_leaves(model)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if not self.pre_quantized:
            if any(hasattr(module, "_hf_hook") for module in model.modules()):
                raise ValueError(
                    "A model that is offloaded or spread over devices cannot be quantized while it loads. "
                    "Run `gpt2b convert SRC DST --quantize FORMAT`, and load DST."
                )
            self._swap_leaves(model)
        return model

    def _swap_leaves(self, model: Any) -> None:
        format, tied = self.quantization_config.format, "lm_head.weight" in model.all_tied_weights_keys
        for name in [name for name, _ in model.named_modules()]:
            dense = model.get_submodule(name)
            is_leaf = isinstance(dense, nn.Linear | nn.Embedding)
            if not is_leaf or (replacement := _replacement(name, dense.weight.shape, format)) is None:
                continue
            module = replacement[0](dense, replacement[1])
            if name == "lm_head" and tied:
                shared = dict(model.get_input_embeddings().named_parameters())
                module.hold(shared)
                _tie(model, list(shared))
            elif not self.pre_quantized:
                stored = quantize_tensor(f"{name}.weight", dense.weight, format)
                module.hold({key.removeprefix(f"{name}."): value for key, value in stored.items()})
            model.set_submodule(name, module)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for name, module in list(model.named_modules()):
            if not isinstance(module, QuantizedMatrix):
                continue
            if isinstance(module, QuantizedEmbedding):
                dense: nn.Module = nn.Embedding(module.out_features, module.in_features, device="meta")
            else:
                dense = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
                dense.bias = module.bias
            if name == "lm_head" and "lm_head.weight" in model.all_tied_weights_keys:
                dense.weight = model.get_input_embeddings().weight
                _tie(model, ["weight"])
            else:
                dense.weight = nn.Parameter(module.dequantize(dtype or model.dtype))
            model.set_submodule(name, dense.train(module.training))
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _tie(model: Any, parts: list[str]) -> None:
    """Tell Transformers which of the head's parameters are the embedding's."""
    model._tied_weights_keys = {f"lm_head.{part}": f"model.embed_tokens.{part}" for part in parts}
    model.all_tied_weights_keys = dict(model._tied_weights_keys)


def register() -> None:
    """Safe to repeat."""
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = GPT2BQuantizationConfig
    AUTO_QUANTIZER_MAPPING[METHOD] = GPT2BQuantizer
