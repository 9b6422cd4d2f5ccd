"""What `from_pretrained` and `from_config` refuse before they allocate: wrong weights, and too many for the memory."""

import copy
import os
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import is_offline_mode, try_to_load_from_cache
from torch import nn
from transformers.modeling_utils import load_state_dict

from .adapters import check_base
from .configuration_gpt2b import GPT2BConfig
from .folders import UNFINISHED, is_unfinished
from .hub_files import find_file
from .quantization import GPT2BQuantizationConfig
from .stored_files import (
    DENSE_TYPES,
    WRAPPER_NAMES,
    check_weights_file,
    naming_damaged_files,
    read_json,
    refuse_wrong_types,
    some_of,
)

try:
    import psutil
except ImportError:  # remote code can do without
    psutil = None

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Base
else:
    Base = object

_DECODER = re.compile(r"(model\.)?(layers|embed_positions|relative_bias|norm)\.")
_CHECK_THE_CONFIG = "Check that the config belongs to these weights"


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


def is_adapter_of_another(folder: Path, base: str | None) -> bool:
    """Whether the whole model in `folder` is known not to be `base`, the model that an adapter was trained on."""
    if not base or not (folder / "config.json").is_file():
        return False
    try:
        theirs = try_to_load_from_cache(base, "config.json") if not os.path.isdir(base) else f"{base}/config.json"
    except ValueError:  # a path that has gone
        return False
    if not isinstance(theirs, str) or not os.path.isfile(theirs):
        return False
    first, second = (read_json(path).get("provenance") or {} for path in (folder / "config.json", Path(theirs)))
    return any(first[key] != second[key] for key in ("steps", "checksums") if key in first and key in second)


def check_one_model(folder: Path) -> None:
    """Refuse a folder that would load as a mixture of two models."""
    if is_unfinished(folder):
        raise OSError(UNFINISHED.replace("FOLDER", str(folder)))
    # Transformers would put the adapter on the weights beside it, which may hold it already.
    if (adapter := folder / "adapter_config.json").is_file():
        base = read_json(adapter).get("base_model_name_or_path")
        if is_adapter_of_another(folder, base):
            raise ValueError(
                f"{folder} holds both a whole model and an adapter for another one, {base}. Move adapter_config.json "
                "and adapter_model.* into a folder of their own, and load the one that you mean."
            )


def _check_generation_config(folder: Path, name: str, download: dict[str, Any]) -> None:
    """Transformers passes over one that is damaged or that it fails to fetch, and the stop tokens would be lost."""
    path: Path | None = folder / "generation_config.json"
    # A user who asks for the cache alone gets what it holds.
    if not os.path.exists(name) and not download.get("local_files_only") and not is_offline_mode():
        options = {key: download.get(key) for key in ("token", "revision", "cache_dir")}
        file = posixpath.join(download.get("subfolder") or "", "generation_config.json")
        path = path if path and path.is_file() else find_file(name, file, **options)
    if path and path.is_file():
        read_json(path)


class LoadingMixin(Base):
    """Turns Transformers' warnings about a broken checkpoint into errors."""

    def __init__(self, config: GPT2BConfig) -> None:
        _check_memory(config)
        super().__init__(config)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        if name is not None and os.path.isdir(name):
            check_one_model(Path(name, kwargs.get("subfolder") or ""))
        with naming_damaged_files(name):
            loaded = super().from_pretrained(name, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if os.path.isdir(model.name_or_path):
            # PEFT records this as an adapter's base, which must be found from any working directory.
            model.name_or_path = os.path.abspath(model.name_or_path)
        return loaded

    def load_adapter(self, peft_model_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if peft_model_id is not None:
            check_base(Path(peft_model_id, (kwargs.get("adapter_kwargs") or {}).get("subfolder") or ""), self)
        return super().load_adapter(peft_model_id, *args, **kwargs)

    @classmethod
    def _load_pretrained_model(
        cls,
        model: Any,
        state_dict: Any,
        checkpoint_files: list[str] | None,
        load_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        dtypes = {name: tensor.dtype for name, tensor in (state_dict or {}).items() if hasattr(tensor, "dtype")}
        for path in checkpoint_files or []:
            check_weights_file(path)
            if state_dict is None:
                headers = load_state_dict(path, map_location="meta", weights_only=load_config.weights_only)
                dtypes |= {name: tensor.dtype for name, tensor in headers.items() if hasattr(tensor, "dtype")}
        # With a quantizer, Transformers 5.17 takes tensors of any shape, and our kernels would read past their ends.
        is_quantized = isinstance(getattr(model.config, "quantization_config", None), GPT2BQuantizationConfig)
        shapes = {name: weight.shape for name, weight in model.named_parameters()} if is_quantized else {}
        is_packed = load_config.hf_quantizer is not None and load_config.hf_quantizer.pre_quantized
        packed = {name: weight.dtype for name, weight in model.named_parameters() if weight.dtype not in DENSE_TYPES}
        loading_info, offloaded = super()._load_pretrained_model(
            model, state_dict, checkpoint_files, load_config, *args, **kwargs
        )
        for name, shape in shapes.items():
            if (found := model.get_parameter(name).shape) != shape:
                loading_info.mismatched_keys.add((name, found, shape))
        if not loading_info.mismatched_keys and (is_quantized or not is_packed):  # other quantizers know their own
            model._check_types(dtypes, packed if is_packed else {}, loading_info.unexpected_keys)
        if checkpoint_files:
            folder = Path(checkpoint_files[0]).parent
            if model.can_generate():
                source = str(load_config.pretrained_model_name_or_path)
                _check_generation_config(folder, source, load_config.download_kwargs or {})
            model._refuse_surplus(loading_info, folder / "config.json")
        return loading_info, offloaded

    @classmethod
    def _finalize_model_loading(cls, model: Any, load_config: Any, loading_info: Any) -> Any:
        # Transformers allocates and draws whatever was not loaded before it complains, however large that is.
        if loading_info.mismatched_keys and not load_config.ignore_mismatched_sizes:
            name, found, expected = min(loading_info.mismatched_keys)
            remedy = "`ignore_mismatched_sizes=True` initializes such tensors anew"
            if len(found) != len(expected):
                remedy = "One of the two is quantized, so see `quantization_config`"
            raise RuntimeError(
                f"{name} in {model.config.name_or_path} has shape {tuple(found)}, but the config calls for "
                f"{tuple(expected)}. {_CHECK_THE_CONFIG}. {remedy}."
            )
        if not loading_info.conversion_errors:  # which Transformers explains
            model._refuse_missing(copy.copy(loading_info))
        return super()._finalize_model_loading(model, load_config, loading_info)

    def _check_types(self, stored: dict[str, Any], packed: dict[str, Any], unused: set[str]) -> None:
        """Transformers casts whatever a file holds to the model's type, quantized codes included."""
        expected = {name.removeprefix("model."): (dtype,) for name, dtype in packed.items()}
        unused = {name.removeprefix("model.") for name in unused}
        used = {name: dtype for name, dtype in stored.items() if name.removeprefix("model.") not in unused}
        refuse_wrong_types(
            {
                name: dtype
                for name, dtype in used.items()
                if dtype not in expected.get(name.removeprefix("model."), DENSE_TYPES)
            }
        )
        self._was_rounded = self.dtype.itemsize < 4 and any(
            dtype in DENSE_TYPES and dtype != self.dtype for dtype in used.values()
        )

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
