"""What `from_pretrained` and `from_config` refuse before they allocate: wrong weights, and too many for the memory."""

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from .configuration_gpt2b import GPT2BConfig
from .quantization import GPT2BQuantizationConfig
from .stored_files import check_weights_file, naming_damaged_files, read_json

try:
    import psutil
except ImportError:  # remote code can do without
    psutil = None

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Base
else:
    Base = object

# Left in a state_dict by torch.compile, DistributedDataParallel, FSDP and checkpoint wrappers.
WRAPPER_NAMES = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_DECODER = re.compile(r"(model\.)?(layers|embed_positions|relative_bias|norm)\.")
_CHECK_THE_CONFIG = "Check that the config belongs to these weights"


def some_of(names: Iterable[str], shown: int = 4) -> str:
    """The first few names, and how many others there are."""
    ordered = sorted(names)
    return ", ".join(ordered[:shown]) + (f" and {len(ordered) - shown} more" if len(ordered) > shown else "")


def _check_memory(config: GPT2BConfig) -> None:
    """The system grants any amount, and kills the process only once the weights are drawn."""
    probe = nn.LayerNorm(1).weight  # shows where and how parameters are made now: on the meta device, say, or sharded
    if psutil is None or type(probe) is not nn.Parameter or not probe.is_cpu or not probe.numel():
        return
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    mlp = (2 + config.gated_mlp) * config.intermediate_size * (config.num_experts or 1)
    positions = config.max_position_embeddings * config.position_scheme.is_limited
    rows = config.vocab_size + positions + config.num_hidden_layers * (attention + mlp)
    needed = rows * config.hidden_size * probe.element_size()
    if needed > (total := psutil.virtual_memory().total) and needed > total + psutil.swap_memory().total:
        raise MemoryError(
            f"This config makes {needed / 2**30:,.0f} GiB of weights, and the machine has {total / 2**30:,.0f} GiB. "
            'Check its sizes, or build the model under `torch.device("meta")` and shard it.'
        )


class LoadingMixin(Base):
    """Turns Transformers' warnings about a broken checkpoint into errors."""

    def __init__(self, config: GPT2BConfig) -> None:
        _check_memory(config)
        super().__init__(config)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        with naming_damaged_files(pretrained_model_name_or_path):
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @classmethod
    def _load_pretrained_model(
        cls, model: Any, state_dict: Any, checkpoint_files: list[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        for path in checkpoint_files or []:
            check_weights_file(path)
        # With a quantizer, Transformers 5.17 takes tensors of any shape, and our kernels would read past their ends.
        is_quantized = isinstance(getattr(model.config, "quantization_config", None), GPT2BQuantizationConfig)
        shapes = {name: weight.shape for name, weight in model.named_parameters()} if is_quantized else {}
        loading_info, offloaded = super()._load_pretrained_model(model, state_dict, checkpoint_files, *args, **kwargs)
        for name, shape in shapes.items():
            if (found := model.get_parameter(name).shape) != shape:
                loading_info.mismatched_keys.add((name, found, shape))
        if checkpoint_files:
            folder = Path(checkpoint_files[0]).parent
            if (settings := folder / "generation_config.json").is_file():
                read_json(settings)  # Transformers would pass over a damaged one, and lose its stop tokens
            model._refuse_surplus(loading_info, folder / "config.json")
        return loading_info, offloaded

    @classmethod
    def _finalize_model_loading(cls, model: Any, load_config: Any, loading_info: Any) -> Any:
        # Transformers allocates and draws whatever was not loaded before it complains, however large that is.
        if loading_info.mismatched_keys and not load_config.ignore_mismatched_sizes:
            name, found, expected = min(loading_info.mismatched_keys)
            remedy = "`ignore_mismatched_sizes=True` draws such tensors anew"
            if len(found) != len(expected):
                remedy = "One of the two is quantized, so see `quantization_config`"
            raise RuntimeError(
                f"{name} in {model.config.name_or_path} has shape {tuple(found)}, but the config calls for "
                f"{tuple(expected)}. {_CHECK_THE_CONFIG}. {remedy}."
            )
        if not loading_info.conversion_errors:  # which Transformers explains
            model._refuse_missing(copy.copy(loading_info))
        return super()._finalize_model_loading(model, load_config, loading_info)

    def _refuse_surplus(self, loading_info: Any, stored_config: Path) -> None:
        """Part of the decoder may be left out by an argument, such as `num_hidden_layers`, but not by config.json."""
        surplus = [key for key in loading_info.unexpected_keys if _DECODER.match(key)]
        if surplus and not loading_info.missing_and_mismatched() - set(self.all_tied_weights_keys):
            stored, ours = read_json(stored_config) if stored_config.is_file() else {}, self.config.to_dict()
            given = stored.keys() & GPT2BConfig.__annotations__
            is_same_class = stored.get("architectures") == [type(self).__name__]
            if is_same_class and all(stored[name] in (None, ours[name]) for name in given):
                raise ValueError(f"{stored_config} has no place for {some_of(surplus)}. {_CHECK_THE_CONFIG}.")

    def _refuse_missing(self, loading_info: Any) -> None:
        self._adjust_missing_and_unexpected_keys(loading_info)
        missing = set(loading_info.missing_keys)
        for tied in self.all_tied_weights_keys.items():
            missing -= set() if missing.issuperset(tied) else set(tied)
        if lacking := missing - self._rightly_new(missing):
            wrapped = [key for key in loading_info.unexpected_keys if set(key.split(".")) & set(WRAPPER_NAMES)]
            remedy = (
                f"Its keys carry a wrapper's prefix, as in {min(wrapped)}: `gpt2b convert SRC DST` strips it."
                if wrapped
                else f"{_CHECK_THE_CONFIG}, and that no file is missing."
            )
            raise ValueError(f"The checkpoint {self.config.name_or_path} lacks {some_of(lacking)}. {remedy}")
        self._newly_initialized = missing | {key for key, *_ in loading_info.mismatched_keys}

    def _rightly_new(self, missing: set[str]) -> set[str]:
        """The missing tensors that the checkpoint never had: another task's head, or all of cross-attention."""
        new = set()
        if self.base_model is not self and type(self).__name__ not in (self.config.architectures or []):
            new |= {key for key in missing if not key.startswith(f"{self.base_model_prefix}.")}
        cross_attention = {key for key in self.state_dict() if "cross_attn" in key}
        return new | cross_attention if cross_attention <= missing else new
