"""What the steps of the GPU report share: models with random weights, their stock twins, and a clock."""

import copy
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM, GPT2BQuantizationConfig
from modeling_gpt2b.configuration_gpt2b import DROPOUTS
from modeling_gpt2b.conversion.configs import export_config
from modeling_gpt2b.conversion.families import FAMILIES
from modeling_gpt2b.conversion.lazy import LazyModel, stored_tensors
from modeling_gpt2b.conversion.tensors import export_tensors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Figures = dict[str, Any]

_LLAMA = {"position_embedding_type": "rope", "norm_type": "rmsnorm", "gated_mlp": True, "hidden_act": "silu"}
_LLAMA |= {"attention_bias": False, "attention_output_bias": False, "mlp_bias": False}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_SIZES += ("num_attention_heads", "num_key_value_heads")
# Each shape's stock family, and how it differs from the preset. The chat models' sizes are their published ones.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "2b": ("gpt2", {}),
    "SmolLM2-1.7B": ("llama", _LLAMA | dict(zip(_SIZES, (49152, 2048, 8192, 24, 32, 32), strict=True))),
    "Qwen2.5-1.5B": (
        "qwen2",
        _LLAMA | dict(zip(_SIZES, (151936, 1536, 8960, 28, 12, 2), strict=True)) | {"attention_bias": True},
    ),
}


@dataclass(frozen=True)
class Subject:
    """A shape to measure. A dry run keeps its kind of block and takes the sizes of the `tiny` preset."""

    shape: str = "2b"
    dry: bool = False

    def config(self, **overrides: Any) -> GPT2BConfig:
        fields = {name: value for name, value in SHAPES[self.shape][1].items() if not (self.dry and name in _SIZES)}
        fields |= dict.fromkeys(DROPOUTS, 0.0) | {"bos_token_id": 0, "eos_token_id": 0}
        fields |= {"vocab_size": 512, "max_position_embeddings": 64} if self.dry else {}
        return GPT2BConfig.from_preset("tiny" if self.dry else "2b", **fields | overrides)

    def ours(self, dtype: torch.dtype, quantize: str | None = None, **overrides: Any) -> Any:
        """The same random weights on every call."""
        torch.manual_seed(0)
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(self.config(**overrides), dtype=dtype).eval()
        if quantize is None:
            return model
        options = {"quantization_config": GPT2BQuantizationConfig(quantize), "dtype": dtype, "device_map": DEVICE}
        return GPT2BForCausalLM.from_pretrained(None, config=model.config, state_dict=model.state_dict(), **options)

    def stock(self, dtype: torch.dtype) -> Any:
        """Transformers' own model with the weights of `ours`."""
        ours, family = self.ours(dtype), FAMILIES[SHAPES[self.shape][0]]
        config, as_exported = export_config(family, copy.deepcopy(ours.config))
        readers = {name: tensor.detach for name, tensor in stored_tensors(ours).items()}
        weights = export_tensors(LazyModel(ours.config, readers), as_exported, family)
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        loaded = model.load_state_dict({name: read() for name, read in weights.items()}, strict=False)
        assert loaded.missing_keys == ["lm_head.weight"] and not loaded.unexpected_keys, loaded
        return model

    def random_ids(self, rows: int, length: int) -> torch.Tensor:
        return torch.randint(1, self.config().vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def peak_gib() -> float:
    """The most memory in use since the last call."""
    if DEVICE != "cuda":
        return 0.0
    peak = torch.cuda.max_memory_allocated()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return round(peak / 2**30, 2)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return round(float((actual - expected).norm() / expected.norm()), 5)
