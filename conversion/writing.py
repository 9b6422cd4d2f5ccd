"""Writing safetensors shards, with only one shard in memory."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from modeling_gpt2b.provenance import Checksums, combine_hashes, weight_hash
from modeling_gpt2b.quantization import quantize_tensor

from .lazy import Weights, finite

SHARD_BYTES = 2**29


def write_weights(weights: Weights, folder: Path, dtype: torch.dtype | None, quantize: str | None = None) -> Checksums:
    """Write `model.safetensors`, or shards and their index. Tensors are cast to any `dtype`, and then quantized."""
    contents: list[list[str]] = []
    hashes: dict[str, int] = {}
    total_bytes = 0
    for shard in _shards(weights, dtype, quantize):
        save_file(shard, folder / f"{len(contents)}.shard", metadata={"format": "pt"})
        contents.append(list(shard))
        hashes |= {name: weight_hash(name, tensor) for name, tensor in shard.items()}
        total_bytes += _bytes(shard)
        shard.clear()  # before the next is filled

    if len(contents) == 1:
        (folder / "0.shard").rename(folder / "model.safetensors")
        return combine_hashes(hashes)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / f"{number}.shard").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return combine_hashes(hashes)


def _shards(weights: Weights, dtype: torch.dtype | None, quantize: str | None) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, read in tqdm(weights.items(), "Converting", unit=" tensors", leave=False, disable=None):
        # The copy frees a slice from its parent, and parts tensors that share memory, which safetensors refuses.
        tensor = finite(read().to(dtype=dtype, memory_format=torch.contiguous_format, copy=True), name)
        stored = quantize_tensor(name, tensor, quantize) if quantize else {name: tensor}
        if shard and _bytes(shard) + _bytes(stored) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= stored
    yield shard


def _bytes(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
