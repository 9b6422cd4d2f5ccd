"""Writing safetensors shards, with only one shard in memory."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from modeling_gpt2b.quantization import quantize_tensor

from .lazy import Weights, finite

SHARD_BYTES = 2**30


def _bytes(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def write_weights(weights: Weights, folder: Path, dtype: torch.dtype, quantize: str | None = None) -> None:
    """Write `model.safetensors`, or shards and their index. Tensors are cast to `dtype`, and then quantized."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total_bytes = 0

    def write_shard() -> None:
        save_file(held, folder / f"{len(shards)}.shard", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, read in tqdm(weights.items(), "Converting", unit=" tensors", leave=False, disable=None):
        # The copy frees a slice from its parent, and parts tensors that share memory, which safetensors refuses.
        tensor = finite(read().to(dtype, memory_format=torch.contiguous_format, copy=True), name)
        stored = quantize_tensor(name, tensor, quantize) if quantize else {name: tensor}
        if held and _bytes(held) + _bytes(stored) > SHARD_BYTES:
            write_shard()
        held |= stored
        total_bytes += _bytes(stored)
    write_shard()

    if len(shards) == 1:
        (folder / "0.shard").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{index}.shard").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    contents = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
