"""Ollama's Modelfile for an exported GGUF file."""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from .gguf_vocabulary import Vocabulary

_MARK = "\ue000"  # stands for a message's text
_NOT_PLAIN_TEXT = re.compile(r'{{|{\Z|"""')  # would end the template, or start an action in it


def modelfile(file_name: str, vocabulary: Vocabulary, generation: Mapping[str, Any]) -> str:
    """The file's text: the model, its chat template in Go's syntax, its stop tokens and its sampling settings."""
    lines = [f"FROM ./{file_name}"]
    if template := _go_template(vocabulary):
        lines.append(f'TEMPLATE """{template}"""')
    stops = [str(vocabulary.tokenizer.decode([index])) for index in vocabulary.stop_ids]
    # A Modelfile has no escapes. A stop token that cannot be quoted still works through the GGUF file.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\r\n]+', stop)]
    lines.append(f"PARAMETER repeat_penalty {float(generation.get('repetition_penalty') or 1)}")  # Ollama's is 1.1
    if generation.get("do_sample"):
        kinds = {"temperature": float, "top_k": int, "top_p": float}
        lines += [f"PARAMETER {name} {kind(generation[name])}" for name, kind in kinds.items() if generation.get(name)]
    return "\n".join(lines) + "\n"


def _go_template(vocabulary: Vocabulary) -> str | None:
    """Read off what the chat template puts between messages. None, if it does more than that."""
    tokenizer = vocabulary.tokenizer
    if not tokenizer.chat_template:
        return None

    def gaps(*roles: str) -> list[str]:
        messages = [{"role": role, "content": _MARK} for role in roles]
        try:
            text = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError:  # some templates refuse a system message
            return []
        return text.removeprefix(str(tokenizer.bos_token) if vocabulary.adds_bos else "").split(_MARK)

    turns, with_system = gaps("user", "assistant", "user"), gaps("system", "user")
    if len(turns) != 4 or turns[1] != turns[3] or any(map(_NOT_PLAIN_TEXT.search, turns + with_system)):
        return None
    start, after_user, after_reply, _ = turns
    if len(with_system) == 3:
        start = "{{ if .System }}" + "{{ .System }}".join(with_system[:2]) + "{{ else }}" + start + "{{ end }}"
    user = '{{ if eq .Role "user" }}{{ .Content }}' + after_user
    reply = '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_reply
    return start + "{{ range .Messages }}" + user + reply + "{{ end }}{{ end }}"
