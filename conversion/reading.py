"""Reading safetensors and pickled checkpoints, single or sharded, one tensor at a time."""

import pickle
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from modeling_gpt2b.pretrained import fetch, has_file
from modeling_gpt2b.stored_files import WRAPPER_NAMES, check_weights_file, shard_names

from .lazy import Weights

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_STATE_DICT_KEYS = ("model", "model_state_dict", "state_dict")
# Pages of a mapped file count as the process's memory until it is closed.
_REMAP_AFTER_BYTES = 2**28


def find_weight_files(name: str) -> list[Path]:
    """The weight files of a folder or a Hub repository, in the order that Transformers prefers them."""
    for file in _WEIGHT_FILES:
        if has_file(name, file):
            return [fetch(name, file)]
        if has_file(name, f"{file}.index.json"):
            return [fetch(name, shard) for shard in shard_names(fetch(name, f"{file}.index.json"))]
    raise FileNotFoundError(f"{name} has no weights: it lacks {' and '.join(_WEIGHT_FILES)}, whole or in shards.")


class Checkpoint:
    """The tensors of some files, by names that are free of wrappers' prefixes."""

    def __init__(self, files: list[Path]) -> None:
        self.weights: Weights = {}
        self.shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self.model_args: Mapping[str, Any] = {}  # what nanoGPT stores beside its weights
        self.was_wrapped = False
        self._open_pickle: tuple[Path, Mapping[str, Tensor]] | None = None
        self._bytes_read = 0
        for file in files:
            check_weights_file(file)
            for key, (shape, dtype) in self._list(file).items():
                name = ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)
                if name in self.weights:
                    raise ValueError(f"{file} holds a second tensor named {name}. Remove the one that is not wanted.")
                self.was_wrapped |= name != key
                self.weights[name], self.shapes[name] = partial(self._read, file, key), shape
                self.dtypes[name] = dtype

    def _list(self, file: Path) -> dict[str, tuple[torch.Size, torch.dtype]]:
        tensors = load_state_dict(file, map_location="meta") if file.suffix == ".safetensors" else self._unpickled(file)
        return {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}

    def _read(self, file: Path, key: str) -> Tensor:
        if file.suffix == ".safetensors":
            with safe_open(file, framework="pt") as tensors:
                return tensors.get_tensor(key)
        if self._bytes_read > _REMAP_AFTER_BYTES and zipfile.is_zipfile(file):
            self._open_pickle, self._bytes_read = None, 0
        tensor = self._unpickled(file)[key].detach()
        self._bytes_read += tensor.nbytes
        return tensor

    def _unpickled(self, file: Path) -> Mapping[str, Tensor]:
        if self._open_pickle is None or self._open_pickle[0] != file:
            self._open_pickle = None  # frees the last shard before the next is read
            self._open_pickle = file, self._state_dict(file)
        return self._open_pickle[1]

    def _state_dict(self, file: Path) -> Mapping[str, Tensor]:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
            raise ValueError(
                f"{file} is no weights file, is damaged, or holds Python objects that are not safe to load. "
                "Save only the weights: torch.save(model.state_dict(), path)."
            ) from error
        if isinstance(stored, Mapping):
            self.model_args = stored.get("model_args", {})
            stored = next((stored[key] for key in _STATE_DICT_KEYS if key in stored), stored)
        if not isinstance(stored, Mapping) or not any(isinstance(value, Tensor) for value in stored.values()):
            raise ValueError(f"{file} holds no state_dict, at its top or under {', '.join(_STATE_DICT_KEYS)}.")
        return {key: value for key, value in stored.items() if isinstance(value, Tensor)}
