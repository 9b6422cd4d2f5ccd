"""Reading a model's files, so that one that is damaged or too new is named. The libraries' own errors name none."""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from .file_names import MODEL_FILES

# Left in a state_dict by torch.compile, DistributedDataParallel, FSDP and checkpoint wrappers.
WRAPPER_NAMES = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# Any other type, float8 included, holds codes that mean nothing without their scales.
DENSE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PARSING_ERRORS = (
    SafetensorError,
    UnpicklingError,
    json.JSONDecodeError,
    UnicodeDecodeError,
    LookupError,
    TypeError,
    AttributeError,
)


def some_of(names: Iterable[str], shown: int = 4) -> str:
    """The first few names, and how many others there are."""
    ordered = sorted(names)
    return ", ".join(ordered[:shown]) + (f" and {len(ordered) - shown} more" if len(ordered) > shown else "")


def refuse_wrong_types(dtypes: dict[str, torch.dtype]) -> None:
    """Refuse tensors that are quantized where the config calls for dense ones, or the reverse, if there are any."""
    if dtypes:
        named = some_of((f"{name} as {str(dtype).removeprefix('torch.')}" for name, dtype in dtypes.items()), 2)
        raise ValueError(
            f"The checkpoint stores {named}, which does not fit its config. Casting quantized values gives wrong "
            "weights. Use the original checkpoint, or restore the config's `quantization_config`."
        )


def check_format(what: object, version: Any, newest: int) -> None:
    """Refuse a stored format that this release does not know. `docs/formats.md` describes those that it does."""
    if version not in range(1, newest + 1):
        raise ValueError(f"{what} is in format {version!r}, and this release reads up to {newest}. Upgrade gpt2b.")


def _damaged(path: str | os.PathLike[str], reason: object) -> OSError:
    return OSError(f"{path} is truncated or damaged ({reason}). Download or save it again.")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damaged(path, error) from error
    if not isinstance(fields, dict):
        raise _damaged(path, "it holds no JSON object")
    return fields


def shard_names(index: Path) -> list[str]:
    """The weight files that an index lists. They lie beside it, or pushing would upload a file from elsewhere."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise _damaged(index, "it has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise _damaged(index, f"{name!r} is not the name of a file beside it")
    return sorted(set(weight_map.values()))


def refuse_gguf(path: Path) -> None:
    """GGUF is only ever written."""
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":
            raise ValueError(
                f"{path} is a GGUF file, which llama.cpp and Ollama run and GPT-2B does not read. Give the folder or "
                "the Hub name of the model that it was made from."
            )


def check_weights_file(path: str | os.PathLike[str]) -> None:
    """Reads only the header."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is missing, though the index lists it. Download or save the model again.")
    if os.fspath(path).endswith(".safetensors"):
        try:
            with safe_open(path, framework="pt"):
                return
        except SafetensorError as error:
            raise _damaged(path, error) from error
    refuse_gguf(Path(path))
    with open(path, "rb") as file:
        start = file.read(2)
    if not start or (start == b"PK" and not zipfile.is_zipfile(path)):
        raise _damaged(path, "it ends too early")


def check_model_files(folder: str | os.PathLike[str]) -> None:
    """Check the JSON and safetensors files of the model and the tokenizer in a folder, if it is one."""
    for path in sorted(Path(folder).glob("*")):
        if re.fullmatch(MODEL_FILES, path.name):
            if ".index." in path.name:
                shard_names(path)
            elif path.suffix == ".json":
                read_json(path)
            elif path.suffix == ".safetensors":
                check_weights_file(path)


@contextmanager
def naming_damaged_files(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """If loading from `folder` fails to parse something, look for the file that is to blame."""
    try:
        yield
    except _PARSING_ERRORS:
        if folder:
            check_model_files(folder)
        raise
