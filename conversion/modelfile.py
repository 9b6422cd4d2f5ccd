"""Ollama's Modelfile for an exported GGUF file."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .gguf_vocabulary import Vocabulary
from .go_template import go_template

# Transformers' setting -> Ollama's name for it, and Transformers' default. Ollama's defaults are others.
_SAMPLING = {
    "temperature": ("temperature", 1.0),
    "top_k": ("top_k", 50),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "typical_p": ("typical_p", 1.0),
}
# Settings that change the text and that Ollama lacks -> the value at which they do nothing.
_UNSUPPORTED = {
    "num_beams": 1,
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "top_h")),
}


def modelfile(
    file_name: str, vocabulary: Vocabulary, generation: Mapping[str, Any], context: int, licences: Sequence[str]
) -> tuple[str, list[str]]:
    """The file's text, with the chat template, the generation config and the licences, and notes for the user."""
    generation = {name: value for name, value in generation.items() if value is not None}
    lines, notes = [f"FROM ./{file_name}"], []
    if template := go_template(vocabulary.tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    elif vocabulary.tokenizer.chat_template:
        notes.append(
            "The chat template does more than put fixed text between messages, so the Modelfile has no TEMPLATE. "
            "Add one before you chat with the model in Ollama. llama.cpp uses the template in the GGUF file."
        )

    strings = generation.get("stop_strings", [])
    strings = [strings] if isinstance(strings, str) else strings
    tokens = [str(vocabulary.tokenizer.decode([index])) for index in vocabulary.stop_ids]
    # A stop token that cannot be quoted still works through the GGUF file.
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in [*tokens, *strings] if _can_quote(stop)]
    lines += [f"PARAMETER {name} {value}" for name, value in _parameters(generation, context).items()]
    lines += ['LICENSE """' + text.replace('"""', "'''").strip() + '\n"""' for text in licences]

    lost = [name for name, idle in _UNSUPPORTED.items() if (generation.get(name) or idle) != idle]
    if lost := lost + ["stop_strings"] * (not all(map(_can_quote, strings))):
        notes.append(f"A Modelfile cannot express the generation config's {', '.join(lost)}.")
    return "\n".join(lines) + "\n", notes


def _parameters(generation: Mapping[str, Any], context: int) -> dict[str, float]:
    parameters = {theirs: type(default)(generation.get(ours, default)) for ours, (theirs, default) in _SAMPLING.items()}
    if not generation.get("do_sample"):
        parameters["temperature"] = 0
    parameters["repeat_penalty"] = float(generation.get("repetition_penalty", 1))
    if parameters["repeat_penalty"] != 1:
        parameters["repeat_last_n"] = context  # as in Transformers; Ollama would look back 64 tokens
    if "max_new_tokens" in generation:
        parameters["num_predict"] = int(generation["max_new_tokens"])
    return parameters


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops what is not printable."""
    return bool(text) and '"""' not in text and re.sub(r"[\n\t]", "", text).isprintable()


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"'
