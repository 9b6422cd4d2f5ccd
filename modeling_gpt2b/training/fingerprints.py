"""Hashes of a run's weights and data, by which a checkpoint is matched with the run that wrote it."""

import copy
import functools
import hashlib
import itertools
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..data import WindowCollator
from ..provenance import weight_hash
from .optimizers import local
from .weights import has_adapter, without_adapter

WEIGHTS, ADAPTER = "starting weights", "starting adapter"
COLLATED_ROWS = 8


def weights_fingerprints(model: Any) -> dict[str, str]:
    """Of every value. Random values that hold nothing yet are left out, so that their seed does not matter."""
    base, blank = without_adapter(model), set()
    for key in getattr(base, "_newly_initialized", ()):  # such as a new classification head
        blank |= {id(weight) for name, weight in base.named_parameters() if name.startswith(key.rpartition(".")[0])}
    for module in model.modules():
        if hasattr(module, "lora_B") and not any(weight.any() for weight in module.lora_B.parameters()):
            blank |= {id(weight) for weight in module.lora_A.parameters()}

    def hashed(name: str, weight: Tensor) -> int:
        return 0 if id(weight) in blank or weight.is_meta else weight_hash(name, local(weight.detach()))

    weights, digests = dict(model.named_parameters()), {WEIGHTS: xxhash.xxh3_128(), ADAPTER: xxhash.xxh3_128()}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for (name, weight), value in zip(weights.items(), pool.map(hashed, weights, weights.values()), strict=True):
            part = ADAPTER if has_adapter(model) and weight.requires_grad else WEIGHTS
            digests[part].update(f"{name}{tuple(weight.shape)}{value}".encode())
    return {part: digest.hexdigest() for part, digest in digests.items()}


def add_value(digest: Any, value: Any) -> None:
    """Hash a row, or any part of one, by its content."""
    if isinstance(value, Tensor):
        digest.update(repr(tuple(value.shape)).encode())
        values = value.detach().cpu()
        digest.update((values.double() if values.is_floating_point() else values).numpy().tobytes())
    elif isinstance(value, np.ndarray) and value.dtype != object:
        digest.update(repr(value.shape).encode())
        digest.update(value.tobytes())
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            add_value(digest, key)
            add_value(digest, value[key])
    elif isinstance(value, list | tuple | np.ndarray):
        digest.update(f"[{len(value)}".encode())
        try:
            digest.update(array("q", value))  # token ids, all at once
        except (TypeError, OverflowError):
            for each in value:
                add_value(digest, each)
    elif hasattr(value, "__dict__") and not isinstance(value, str | int | float) and not callable(value):
        add_value(digest, vars(value))
    else:
        digest.update(describe(value).encode("utf-8", "surrogatepass"))


def describe(value: Any) -> str:
    """Like `repr`, and the same in every process."""
    if isinstance(value, str):
        return repr(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(map(describe, value)))
    if isinstance(value, functools.partial):
        return f"{describe(value.func)}{[describe(each) for each in (*value.args, *value.keywords.items())]}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def add_collated(digest: Any, rows: Sequence[Any], collate: Callable[[list[Any]], Any]) -> None:
    """A collator may tokenize or mask, so what it makes of some rows is part of the data. Ours only pads."""
    if not isinstance(getattr(collate, "data_collator", collate), WindowCollator):
        add_value(digest, collate(copy.deepcopy(list(rows))))


def data_fingerprint(dataset: Any, indices: Iterable[int], collate: Callable[[list[Any]], Any]) -> str:
    """The dataset's own `fingerprint`, or a hash of its table, or else of its rows at `indices`."""
    if isinstance(getattr(dataset, "fingerprint", None), str):
        return dataset.fingerprint
    digest = xxhash.xxh3_128(repr(len(dataset)).encode())
    add_collated(digest, [dataset[index] for index in range(min(len(dataset), COLLATED_ROWS))], collate)
    # A transform can give a table any other meaning, so such a dataset is read as the run reads it.
    is_table = type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)
    if is_table and dataset.format["type"] != "custom":
        for table in dataset.with_format("arrow", columns=dataset.format["columns"]).iter(batch_size=1000):
            for name in sorted(table.column_names):
                digest.update(name.encode())
                _add_column(digest, table[name].combine_chunks())
        return digest.hexdigest()
    for index in indices:
        add_value(digest, dataset[int(index)])
    return digest.hexdigest()


def _add_column(digest: Any, column: Any) -> None:
    """An Arrow array, without a Python object for each token."""
    if hasattr(column, "value_lengths"):
        add_value(digest, column.value_lengths().to_numpy(zero_copy_only=False))
        _add_column(digest, column.flatten())
    else:
        add_value(digest, column.to_numpy(zero_copy_only=False))


# Checkpoints from before the starting weights were recorded hold these two, which take samples.


def sampled_weights_fingerprint(model: Any) -> str:
    middles = [weight.detach().flatten()[weight.numel() // 2 :][:64].float() for weight in model.parameters()]
    return hashlib.sha256(torch.cat(middles).cpu().numpy().tobytes()).hexdigest()


def sampled_data_fingerprint(dataset: Any, stream_rows: Iterable[Any] | None) -> str:
    if hasattr(dataset, "fingerprint"):
        return dataset.fingerprint
    length = len(dataset) if stream_rows is None else None
    rows = (
        itertools.islice(stream_rows or (), 100)
        if length is None
        else (dataset[index] for index in range(0, length, 1 + length // 20_000))
    )
    digest = hashlib.sha256(repr(length).encode())
    for row in rows:
        for value in row.values() if hasattr(row, "values") and not torch.is_tensor(row) else [row]:
            digest.update(repr(value.tolist() if hasattr(value, "tolist") else value).encode())
    return digest.hexdigest()
