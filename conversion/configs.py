"""Config fields in and out of a family. What cannot be carried over is refused by name."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.configuration_gpt2b import DROPOUTS

from .family import BIASES, Family, Fields

_SHARED = ("vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
_TRAINING_ONLY = (*DROPOUTS, "survival_prob", "router_aux_loss_coef")
# Fields without effect on a trained model's outputs. Any other, present or future, must survive an export.
_BOOKKEEPING = (
    *PreTrainedConfig().to_dict().keys() - GPT2BConfig.__annotations__.keys(),
    *("initializer_range", "init_strategy", "init_method", "classifier_dropout", "output_router_logits"),
    *("use_cache", "auto_map", "provenance"),
)


def import_config(family: Family, theirs: PreTrainedConfig) -> GPT2BConfig:
    """Our config for a stock one."""
    if unsupported := _unsupported(family, theirs):
        raise ValueError(f"GPT-2B cannot express this {family.name} model's {unsupported}, so it is not converted.")
    return GPT2BConfig(**_our_fields(family, theirs))


def export_config(family: Family, ours: GPT2BConfig) -> tuple[PreTrainedConfig, GPT2BConfig]:
    """The stock config, and what it is when imported again: ours, but for biases that become zeros."""
    fields: Fields = {name: getattr(ours, name) for name in _SHARED}
    for our_name, their_name in family.fields.items():
        value = copy.deepcopy(getattr(ours, our_name))
        fields[their_name] = max(value, fields[their_name]) if their_name in fields else value
    fields = {name: value for name, value in fields.items() if value is not None or name in _SHARED}
    theirs = AutoConfig.for_model(family.name, architectures=[family.architecture], **fields | family.write(ours))

    # Importing it again shows what was lost, with no list of exceptions to keep up to date.
    again = GPT2BConfig(**_our_fields(family, theirs))
    before, after = _effective(ours), _effective(again)
    lost = [
        f"{name}={value!r}"
        for name, value in before.items()
        if after.get(name, value) != value and not (name in BIASES and not value)
    ]
    if unsupported := _unsupported(family, theirs):
        lost.append(unsupported)
    if lost:
        raise ValueError(f"{family.name} cannot express {', '.join(lost)}. Choose another architecture.")
    return theirs, again


def left_out_of_export(ours: GPT2BConfig, again: GPT2BConfig) -> list[str]:
    """Our training-only settings that the exported config does not hold."""
    names = [name for name in _TRAINING_ONLY if name != "router_aux_loss_coef" or ours.num_experts]
    return [f"{name}={getattr(ours, name)}" for name in names if getattr(ours, name) != getattr(again, name)]


def left_out_of_import(family: Family, theirs: PreTrainedConfig) -> list[str]:
    """Their training-only settings that ours does not hold."""
    return [f"{name}={value}" for name in family.training_only if (value := _lookup(theirs, name, None))]


def _our_fields(family: Family, theirs: PreTrainedConfig) -> Fields:
    names = {name: name for name in _SHARED} | dict(family.fields)
    renamed = {ours: copy.deepcopy(getattr(theirs, name, None)) for ours, name in names.items()}
    renamed = {name: value for name, value in renamed.items() if value is not None or name in _SHARED}
    return dict.fromkeys(DROPOUTS, 0.0) | dict(family.fixed) | renamed | family.read(theirs)


def _unsupported(family: Family, theirs: PreTrainedConfig) -> str:
    required = {"is_causal": True, "add_cross_attention": False, **family.required}
    expected = {name: value(theirs) if callable(value) else value for name, value in required.items()}
    found = {name: _lookup(theirs, name, value) for name, value in expected.items()}
    return ", ".join(f"{name}={value!r}" for name, value in found.items() if value != expected[name])


def _lookup(config: Any, path: str, default: Any) -> Any:
    for name in path.split("."):
        config = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    return default if config is None else config


def _effective(config: GPT2BConfig) -> Fields:
    """The fields that decide this model's outputs."""
    names = GPT2BConfig().to_dict().keys() - {*_BOOKKEEPING, *_TRAINING_ONLY}
    fields = {name: getattr(config, name) for name in sorted(names - config.idle_fields.keys())}
    if rope := fields.get("rope_parameters"):
        fields["rope_parameters"] = {"partial_rotary_factor": 1.0, **rope}
    return fields
