"""Tensors in and out of a family, by its table of modules."""

import re
from collections.abc import Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor

from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.stored_files import DENSE_TYPES, refuse_wrong_types, some_of

from .family import Family, Module
from .lazy import EMBEDDING, HEAD, LazyModel, LazyTensor, Weights, stored_shapes, then, with_fields
from .reading import Checkpoint

# Masks and frequencies that older code stored, and that follow from the config.
_BUFFERS = re.compile(r".*\.((attn|attention)\.(bias|masked_bias|scale)|rotary_emb\.inv_freq)")


def import_tensors(
    checkpoint: Checkpoint, config: GPT2BConfig, modules: tuple[Module, ...] = (), prefix: str = ""
) -> LazyModel:
    """Our model for a checkpoint, which must hold exactly the tensors that `config` calls for."""
    stored = {name: dtype for name, dtype in checkpoint.dtypes.items() if not _BUFFERS.fullmatch(name)}
    refuse_wrong_types({name: dtype for name, dtype in stored.items() if dtype not in DENSE_TYPES})
    can_tie = config.tie_word_embeddings and EMBEDDING in stored_shapes(config)
    shapes = stored_shapes(with_fields(config, tie_word_embeddings=False))
    weights: Weights = {}
    missing: dict[str, str] = {}
    unused = {name for name in checkpoint.weights if not _BUFFERS.fullmatch(name)}
    for theirs, module, parts in _pairs(shapes, modules):
        is_renamed_on_saving = parts[0].endswith((HEAD, ".mlp.gate.weight"))  # a state_dict has our name for these
        spellings = (theirs, theirs.removeprefix(prefix), *(parts if is_renamed_on_saving else ()))
        name = next((name for name in spellings if name in checkpoint.weights), None)
        if name is None:
            missing[parts[0]] = theirs
            continue
        unused.discard(name)
        found, expected = tuple(checkpoint.shapes[name]), module.their_shape(shapes[parts[0]])
        if found != expected:
            raise ValueError(f"{name} has shape {found}, but the config calls for {expected}. Do they belong together?")
        for index, part in enumerate(parts):
            weights[part] = then(checkpoint.weights[name], module.split, index, config.num_attention_heads)

    if can_tie and (HEAD in weights or EMBEDDING in weights):
        head = weights.pop(HEAD, None)
        if head and EMBEDDING in weights and not torch.equal(head(), weights[EMBEDDING]()):
            # Transformers does the same: a head that differs is kept, whatever the config says.
            weights[HEAD], config = head, with_fields(config, tie_word_embeddings=False)
        elif head:
            weights.setdefault(EMBEDDING, head)
        missing = {ours: theirs for ours, theirs in missing.items() if ours not in (HEAD, EMBEDDING)}
    if missing:
        raise ValueError(f"The checkpoint lacks {some_of(missing.values())}. Is a file missing, or the config wrong?")
    if unused:
        raise ValueError(f"GPT-2B has no place for {some_of(unused)}, and converting without them would change it.")
    return LazyModel(config, weights)


def export_tensors(model: LazyModel, config: GPT2BConfig, family: Family) -> Weights:
    """Their tensors. `config` is the model's own, plus any biases that the family insists on: those become zeros."""
    shapes = stored_shapes(config)
    zeros = partial(torch.zeros, dtype=cast(torch.dtype, model.config.dtype))
    weights: Weights = {}
    for theirs, module, parts in _pairs(shapes, family.modules):
        reads = [model.weights.get(part) or partial(zeros, shapes[part]) for part in parts]
        weights[theirs] = partial(_joined, module, reads, config.num_attention_heads)
    return family.after_export(weights, config)


def _joined(module: Module, reads: list[LazyTensor], heads: int) -> Tensor:
    return module.join([read() for read in reads], heads)


def _pairs(names: dict[str, torch.Size], modules: tuple[Module, ...]) -> Iterator[tuple[str, Module, list[str]]]:
    """Each of their tensors: its name, its row in the table, and the names of ours that it holds."""
    by_part = {part: module for module in modules for part in module.parts}
    for name in names:
        path, _, kind = name.rpartition(".")
        numbers, pattern = re.findall(r"(?<=\.)\d+(?=\.)", name), re.sub(r"\.\d+\.", ".{}.", name).rpartition(".")[0]
        module = by_part.get(pattern)
        if module is None:
            yield name, Module(path, path), [name]
        elif pattern == module.parts[0]:
            parts = [f"{part.format(*numbers)}.{kind}" for part in module.parts]
            yield f"{module.theirs.format(*numbers)}.{kind}", module, parts
