"""Fills the model card's template."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template

from modeling_gpt2b.card_text import as_text

# A row of the architecture table -> its config field. Rows without a value are left out.
_ROWS = {
    "Model type": "model_type",
    "Layers": "num_hidden_layers",
    "Width": "hidden_size",
    "MLP width": "intermediate_size",
    "Attention heads": "num_attention_heads",
    "Key and value heads": "num_key_value_heads",
    "Layer types": "layer_types",
    "Experts": "num_experts",
    "Context": "max_position_embeddings",
    "Vocabulary": "vocab_size",
    "Positions": "position_embedding_type",
    "Norm": "norm_type",
    "Norm position": "norm_position",
    "Activation": "hidden_act",
    "Gated MLP": "gated_mlp",
    "Tied head": "tie_word_embeddings",
    "Stored as": "dtype",
    "Quantization": "quantization_config",
}


def fill_template(config: Mapping[str, Any], essentials: Mapping[str, Any]) -> str:
    """The card's body, from a saved config and the parts that `model_card` has put into Markdown."""
    source = Path(__file__).with_name("template.md").read_text(encoding="utf-8")
    return Template(source, trim_blocks=True, undefined=StrictUndefined).render(
        essentials,
        parameters=as_text(essentials["parameters"]),
        model_type=config["model_type"],
        architecture=[(label, _cell(config[field])) for label, field in _ROWS.items() if config.get(field)],
    )


def _cell(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{key} {item}" for key, item in value.items()]
    if isinstance(value, list):
        value = ", ".join(dict.fromkeys(map(str, value)))
    return "yes" if value is True else as_text(value)
