"""Patterns for the names of the files that make up a model."""

import re
from collections.abc import Iterable


def weight_files(variant: str | None = None) -> str:
    """A pattern for the names of a model's weight files: single or sharded, safetensors or pickled."""
    tag = re.escape(f".{variant}") if variant else ""
    shard = r"(-\d{5}-of-\d{5})?"
    return rf"(model|pytorch_model)({tag}{shard}\.(safetensors|bin)|\.(safetensors|bin)\.index{tag}\.json)"


ADAPTER_FILES = r"adapter_config\.json|adapter_model\.(safetensors|bin)"
# A tokenizer has at least one of these.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json|(tokenizer|spiece)\.model"
    r"|(merges|vocab)\.txt|chat_template\.jinja|additional_chat_templates(/.*)?"
)
# What Transformers reads from a model's folder. One left from another model would silently become part of the new one.
MODEL_FILES = rf"{weight_files()}|(generation_)?config\.json|{ADAPTER_FILES}|{TOKENIZER_FILES}"
_LEGAL = "LICEN[CS]E|NOTICE|COPYING|USE_POLICY"
# Longer names count only in capitals, as in LICENSE-MIT or model.LICENSE, so that license-key.txt is never uploaded.
LEGAL_FILES = rf"((?i:{_LEGAL})|([^/]*\.)?({_LEGAL})(-[A-Z0-9.-]+)?)(\.txt|\.md)?"


def replaced_by_model(variant: str | None = None) -> str:
    """A pattern for the files that saving a whole model makes obsolete. An adapter would be applied on top of it."""
    return rf"{weight_files(variant)}|generation_config\.json|{ADAPTER_FILES}"


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if re.fullmatch(pattern, name))
