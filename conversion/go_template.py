"""A chat template in Go's syntax, for Ollama. It is read off the text that the original puts between messages."""

import json
import re
from itertools import pairwise, product

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .older_readers import added_tokens_around_text

# Each is tried as it is, and after a system message.
_CONVERSATIONS = [
    ("user",),
    ("user", "assistant"),
    ("user", "assistant", "user"),
    ("user", "assistant", "user", "assistant"),
    ("user", "assistant", "user", "assistant", "user"),
]
# Many templates refuse these, or treat them as they happen to. They only fill in what the others leave open.
_UNUSUAL_CONVERSATIONS = [
    ("assistant", "user"),  # what Ollama's truncation can leave
    ("user", "assistant", "system", "user"),
    ("user", "assistant", "tool"),
    ("user", "assistant", "tool", "assistant", "user"),
]
# A last message of the assistant's is a reply to be continued, which templates can open differently.
_PREFILL = "prefill"
# Names each message's role and the next one's, as in "user assistant". After the last message comes "end".
_FIND_TRANSITION = (
    "{{ $rest := slice $.Messages $i }}"
    '{{ $role := .Role }}{{ $next := "end" }}'
    '{{ if and (eq (len $rest) 1) (eq $role "assistant") }}{{ $role = "prefill" }}{{ end }}'
    "{{ range $j, $later := $rest }}{{ if eq $j 1 }}{{ $next = $later.Role }}{{ end }}{{ end }}"
    '{{ if and (eq (len $rest) 2) (eq $next "assistant") }}{{ $next = "prefill" }}{{ end }}'
    '{{ $transition := print $role " " $next }}'
)


def go_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """None if there is no template, or if the text between two messages depends on more than their roles."""
    if not tokenizer.chat_template:
        return None
    gaps: dict[tuple[str, str], str] = {}
    for roles, system in product(_CONVERSATIONS + _UNUSUAL_CONVERSATIONS, [(), ("system",)]):
        for transition, gap in _gaps(tokenizer, (*system, *roles)):
            if gaps.setdefault(transition, gap) != gap and roles in _CONVERSATIONS:
                return None
    if not {("start", "user"), ("user", "end"), ("user", "assistant"), ("assistant", "user")} <= gaps.keys():
        return None

    # Messages in an order that the template refuses are joined by a blank line, as Ollama joins those of one role.
    openings = [(f'eq $role "{role}"', _literal(gap)) for (before, role), gap in gaps.items() if before == "start"]
    turns = [
        (f'eq $transition "{role} {following}"', "{{ .Content }}" + _literal(gap))
        for (role, following), gap in gaps.items()
        if role != "start"
    ]
    turns.append(('eq $next "end"', "{{ .Content }}" + _literal(gaps["user", "end"])))
    opening = "{{ if eq $i 0 }}" + _choice(openings, _literal(gaps["start", "user"])) + "{{ end }}"
    turn = _choice(turns, "{{ .Content }}\n\n")
    return "{{ range $i, $message := .Messages }}" + _FIND_TRANSITION + opening + turn + "{{ end }}"


def _gaps(tokenizer: PreTrainedTokenizerBase, roles: tuple[str, ...]) -> list[tuple[tuple[str, str], str]]:
    """The text between each two roles. Empty if the template refuses the conversation, or drops or moves a message."""
    marks = [f"\ue000{number}\ue000" for number in range(len(roles))]
    messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    is_prefill = roles[-1] == "assistant"
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not is_prefill, continue_final_message=is_prefill
        )
    except (TemplateError, ValueError, TypeError):
        return []
    if added_tokens_around_text(tokenizer)[0]:  # Ollama's tokenizer adds this again
        text = str(text).removeprefix(str(tokenizer.bos_token))
    parts = re.split("(\ue000\\d+\ue000)", str(text))
    if parts[1::2] != marks:
        return []
    names = ["start", *roles[:-1], _PREFILL if is_prefill else roles[-1], "end"]
    return list(zip(pairwise(names), parts[::2], strict=True))


def _choice(branches: list[tuple[str, str]], otherwise: str) -> str:
    chain = "else ".join(f"if {test} }}}}{text}{{{{ " for test, text in branches)
    return "{{ " + chain + "else }}" + otherwise + "{{ end }}"


def _literal(text: str) -> str:
    """Text as it is, or as a string in an action where it would start one, end the Modelfile's quote, or be dropped."""
    if not re.search(r'{{|{\Z|"""', text) and text.replace("\n", "").isprintable():
        return text
    escaped = json.dumps(text, ensure_ascii=False)
    return "{{ " + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + " }}"
