"""Transformers 5 renamed fields that Transformers 4 and Ollama's importer still read, so an export has both names."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from modeling_gpt2b.stored_files import read_json

from .family import Fields


def add_older_spellings(folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Complete the config and the tokenizer's config of a stock export."""
    _rewrite(folder / "config.json", _config)
    if tokenizer is not None:
        _rewrite(folder / "tokenizer_config.json", partial(_tokenizer_config, tokenizer))


def added_tokens_around_text(tokenizer: PreTrainedTokenizerBase) -> tuple[bool, bool]:
    """Whether the tokenizer puts its BOS token before a text, and its EOS token after it."""
    ids = tokenizer("a")["input_ids"]
    return ids[0] == tokenizer.bos_token_id, ids[-1] == tokenizer.eos_token_id


def _rewrite(path: Path, change: Callable[[Fields], Fields]) -> None:
    path.write_text(json.dumps(change(read_json(path)), indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _config(fields: Fields) -> Fields:
    older: Fields = {"torch_dtype": fields["dtype"]}
    if rope := dict(fields.get("rope_parameters") or {}):
        older["rope_theta"] = rope.pop("rope_theta")
        share = rope.pop("partial_rotary_factor", 1.0)
        if fields["model_type"] == "gpt_neox":
            older |= {"rotary_emb_base": older["rope_theta"], "rotary_pct": share}
        if rope["rope_type"] != "default":
            older["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if "max_window_layers" in fields and "sliding_attention" in fields["layer_types"]:
        older["max_window_layers"] = fields["layer_types"].index("sliding_attention")
    return fields | older


def _tokenizer_config(tokenizer: PreTrainedTokenizerBase, fields: Fields) -> Fields:
    older: dict[str, Any] = dict(
        zip(("add_bos_token", "add_eos_token"), added_tokens_around_text(tokenizer), strict=True)
    )
    if fields.get("tokenizer_class") == "TokenizersBackend":
        older["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(fields.get("extra_special_tokens"), list):  # Transformers 4 takes only a dict under this name
        older["additional_special_tokens"] = fields.pop("extra_special_tokens")
    if isinstance(templates := tokenizer.chat_template, dict):
        older["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    elif templates:
        older["chat_template"] = templates
    return fields | older
