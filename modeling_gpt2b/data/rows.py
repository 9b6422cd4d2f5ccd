"""The example that each kind of row makes, once its columns are known."""

import re
from contextlib import suppress
from typing import Any

from .examples import Chat, Example, Pair, Place, Text
from .messages import (
    ROLES,
    Message,
    UnusableRow,
    has_reasoning,
    is_false,
    is_true,
    read_list,
    read_messages,
    read_text,
    read_tools,
    with_reasoning,
)
from .options import DataError
from .values import JSON, is_blank, number_as_text

QUESTION_PARTS = ("instruction", "prompt", "problem", "question", "query")  # a row's are joined in this order
_MESSAGES_AS_JSON = re.compile(rf'(?is)\s*(\[\s*)?\{{.*"(role|from)"\s*:\s*"({"|".join(ROLES)})"')
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # Anthropic's preference data is written so
# How chat templates open a chat and an answer: <|im_start|>user, <|assistant|>, <start_of_turn>model, [INST] and so on.
_HEADER = r"(?:<[|｜]?\w*(?:start|turn)\w*[|｜]?>(?:{0})\b(?:<\|\w+\|>)?|<[|｜](?:{0})[|｜]>|\[{1}\])"
_CHAT_OPENING = re.compile(r"(?i)\s*(?:<[^<>\s]+>\s*){0,2}" + _HEADER.format("system|user", "INST|SYSTEM_PROMPT"))
_ANSWER_OPENING = re.compile("(?i)" + _HEADER.format("assistant|model", "/INST") + r"(?:\s|</?think>)*")


class Cells:
    """A row's values by meaning. It remembers which columns were read."""

    def __init__(self, row: dict[str, Any], columns: dict[str, str], is_table: bool, is_named: bool) -> None:
        self._row, self._columns, self._is_table = row, columns, is_table
        self.is_named = is_named  # whether a flag says which column holds the user's turn
        self.used: set[str] = set()
        self.unused_fields: set[str] = set()

    def name(self, meaning: str) -> str:
        return self._columns[meaning].strip().lower()

    def has(self, meaning: str) -> bool:
        return not is_blank(self.peek(meaning))

    def peek(self, meaning: str) -> Any:
        return self._row[self._columns[meaning]] if meaning in self._columns else None

    def take(self, meaning: str) -> Any:
        if meaning in self._columns:
            self.used.add(self._columns[meaning])
        return self.peek(meaning)

    def text(self, meaning: str) -> str:
        value = self.take(meaning)
        name = self._columns.get(meaning, meaning)
        if meaning in ("input", "context", "system") and isinstance(value, list | dict):
            raise DataError(f"{name!r} must hold text. To train without it, pass --ignore-columns {name}.")
        return read_text(number_as_text(value), name)

    def parsed(self, meaning: str) -> Any:
        """The cell's value, with the messages that a table holds as JSON decoded."""
        value = self.peek(meaning)
        if self._is_table and value and _MESSAGES_AS_JSON.match(value):
            with suppress(RecursionError, ValueError):  # then it is text that merely looks like messages
                return JSON.decode(value)
        return value

    def messages(self, meaning: str) -> list[Message] | None:
        """The cell's messages, or None if it holds plain text. This does not mark the column as read."""
        value = self.parsed(meaning)
        if isinstance(value, dict) and "messages" in value:
            read = ("messages", "tools") if meaning == "user" else ("messages",)
            others = (key for key in value if key not in read and not is_blank(value[key]))
            self.unused_fields.update(f"{self._columns[meaning]}.{key}" for key in others)
        if value is self.peek(meaning):
            return _messages_in(value)
        with suppress(DataError):  # a table's text may be JSON of another kind
            return _messages_in(value)
        return None

    def turns(self, meaning: str, role: str) -> list[Message]:
        """The cell's messages, or its text as one message."""
        self.take(meaning)
        messages = self.messages(meaning)
        return [{"role": role, "content": self.text(meaning)}] if messages is None else messages


def _messages_in(value: Any) -> list[Message] | None:
    if isinstance(value, dict):
        value = read_list(value["messages"], "messages") if "messages" in value else [value]
    if not isinstance(value, list):
        return None
    has_speaker = any(isinstance(item, dict) and {"role", "from"} & set(map(str.lower, item)) for item in value)
    return read_messages(value) if has_speaker or not value else None


def is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _read_conversation(cells: Cells, place: Place) -> Example:
    messages = read_messages(read_list(cells.take("messages"), "messages"))
    if not messages:
        return _chat(cells, place, [], [])
    is_answered = messages[-1]["role"] == "assistant"
    if is_answered and is_true(cells.peek("chosen")) and not _ends_in(messages, cells, "rejected"):  # only a mark
        return _chat(cells, place, [], messages)
    if cells.has("chosen"):
        return _chat(cells, place, *_with_chosen_answer(messages, cells))
    if _ends_in(messages, cells, "rejected"):
        raise UnusableRow("its messages end in the rejected answer, and it has no chosen one")
    return _chat(cells, place, [], messages)


def _ends_in(messages: list[Message], cells: Cells, meaning: str) -> int:
    """How many of the last messages are the answer in this cell."""
    if not cells.has(meaning) or messages[-1]["role"] != "assistant":
        return 0
    if answer := cells.messages(meaning):
        return len(answer) if answer[0]["role"] == "assistant" and messages[-len(answer) :] == answer else 0
    return int(str(number_as_text(cells.peek(meaning))).strip() == messages[-1]["content"].strip())


def _with_chosen_answer(messages: list[Message], cells: Cells) -> tuple[list[Message], list[Message]]:
    """The prompt and the chosen answer. `messages` may be the prompt alone, or end in either answer."""
    is_answered = messages[-1]["role"] == "assistant"
    length = _ends_in(messages, cells, "rejected") or _ends_in(messages, cells, "chosen")
    prompt = messages[: len(messages) - (length or is_answered)]
    if not is_answered or length or cells.messages("chosen"):
        chosen = cells.turns("chosen", "assistant")
        for start in range(len(prompt)):  # it may repeat the prompt, or the end of it
            if chosen[: len(prompt) - start] == prompt[start:]:
                return prompt, chosen[len(prompt) - start :]
        if chosen[:1] == prompt[:1]:  # the two part at an earlier answer
            return _split_at_choice(chosen, messages)
        if not (chosen and is_answered) or chosen[0]["role"] == "assistant":
            return prompt, chosen
    raise UnusableRow(
        "its messages end in an answer that is not the chosen one (to train on them, pass --ignore-columns chosen)"
    )


def _read_pair(cells: Cells, place: Place) -> Example:
    if cells.messages("prompt") is None and cells.messages("completion") is None:
        _check_label(cells)
        return Pair(place, cells.text("prompt"), cells.text("completion"))
    return _chat(cells, place, *_without_repeat(cells.turns("prompt", "user"), cells.turns("completion", "assistant")))


def _read_question(cells: Cells, place: Place) -> Example:
    question, answer = cells.turns("user", "user"), cells.turns("assistant", "assistant")
    is_plain = cells.messages("user") is None and cells.messages("assistant") is None
    if cells.messages("user") is None:
        if is_plain and not cells.is_named:
            _check_not_rendered(question[0]["content"], answer[0]["content"], cells)
        parts = *_question_parts(cells), cells.text("input"), cells.text("context")
        question[0]["content"] = "\n\n".join(part for part in parts if part.strip())
        if is_plain and cells.name("assistant") == "chosen" and not cells.is_named:
            question, answer = _split_transcript(question[0]["content"], answer[0]["content"]) or (question, answer)
        if is_plain and not question[0]["content"] and answer[0]["content"].strip():
            raise UnusableRow("no question")
    if answer and not has_reasoning(answer[-1]) and _is_prose(cells.peek("reasoning")):
        answer[-1] = with_reasoning(answer[-1], cells.text("reasoning"))
    if earlier := _read_history(cells):
        if not cells.peek("rejected"):
            return _chat(cells, place, [], earlier + question + answer, needs_template=not is_plain)
        question = earlier + question
    context, rest = _without_repeat(question, answer)
    if not context:
        context, rest = _split_at_choice(rest, cells.messages("rejected"))
    return _chat(cells, place, context, rest, needs_template=not is_plain)


def _question_parts(cells: Cells) -> list[str]:
    """An instruction and a question, say. Many a `prompt` only repeats another column within a template."""
    texts = {name: cells.peek(f"{name} part") for name in QUESTION_PARTS}
    texts[cells.name("user")] = cells.text("user")
    main, parts = texts[cells.name("user")].strip(), []
    for name, text in texts.items():
        if name == cells.name("user"):
            parts.append(text)
        elif isinstance(text := number_as_text(text), str) and cells.messages(f"{name} part") is None:
            is_repeated = (name == "prompt" and main in text) or (cells.name("user") == "prompt" and text in main)
            if not is_repeated and text.strip() not in (main, *map(str.strip, parts)):
                parts.append(cells.text(f"{name} part"))
    return parts


def _check_not_rendered(prompt: str, answer: str, cells: Cells) -> None:
    """A second template would spoil such a row. Only the user can say that its token names are not just text."""
    if not _CHAT_OPENING.match(prompt):
        return
    rest = answer.removeprefix(prompt).lstrip()
    if _ANSWER_OPENING.match(rest) or any(found.end() == len(prompt) for found in _ANSWER_OPENING.finditer(prompt)):
        user, assistant = cells.name("user"), cells.name("assistant")
        raise UnusableRow(
            f"a chat template has rendered it already (to train on it as it is, pass --prompt-column {user} "
            f"--completion-column {assistant}; if it is a message's text, pass --user-column {user})"
        )


def _transcript(text: str) -> list[Message] | None:
    before, *turns = _SPEAKER.split("\n\n" + text.lstrip())
    if before:
        return None
    return read_messages([{"role": turns[at], "content": turns[at + 1]} for at in range(0, len(turns), 2)])


def _split_transcript(prompt: str, chosen: str) -> tuple[list[Message], list[Message]] | None:
    """The turns of a transcript that was cut in two at its last answer."""
    messages = _transcript(prompt) if prompt.rstrip().endswith("\n\nAssistant:") else None
    if not messages or len(messages) < 2:
        return None
    return messages[:-1], [{"role": "assistant", "content": chosen.removeprefix(prompt).removeprefix(" ")}]


def _is_prose(value: Any) -> bool:
    """Some datasets have a column named `reasoning` that only says whether the answer holds any."""
    return isinstance(value, str) and value.strip().lower() not in ("", "on", "off", "true", "false")


def _read_history(cells: Cells) -> list[Message]:
    if not is_list(cells.peek("history")):
        return []
    history = read_list(cells.take("history"), "turns of the history")
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):  # Alpaca's, as LLaMA-Factory writes it
        roles = "user", "assistant"
        history = [{"role": roles[side], "content": pair[side]} for pair in history for side in (0, 1)]
    return read_messages(history)


def _read_preference(cells: Cells, place: Place) -> Example:
    """A row whose `chosen` holds the prompt too."""
    if cells.messages("chosen") is not None:
        return _chat(cells, place, *_split_at_choice(cells.turns("chosen", "assistant"), cells.messages("rejected")))
    if not (messages := _transcript(cells.text("chosen"))):
        return Text(place, cells.text("chosen"))
    return _chat(cells, place, messages[:-1], messages[-1:], needs_template=False)


READERS = {
    "messages": _read_conversation,
    "pair": _read_pair,
    "question": _read_question,
    "preference": _read_preference,
}


def _without_repeat(prompt: list[Message], answer: list[Message]) -> tuple[list[Message], list[Message]]:
    """Many datasets repeat the prompt at the start of the answer's messages."""
    if answer[: len(prompt)] == prompt:
        return (prompt, answer[len(prompt) :]) if len(prompt) > 1 else ([], answer)
    if len(prompt) != 1 or not answer or answer[0]["role"] == "assistant":
        return prompt, answer
    asked = [message["content"].strip() for message in answer if message["role"] == "user"]
    return ([], answer) if prompt[0]["content"].strip() in asked else (prompt, answer)


def _split_at_choice(chosen: list[Message], rejected: list[Message] | None) -> tuple[list[Message], list[Message]]:
    """What both answers share is their prompt."""
    pairs = enumerate(zip(chosen[:-1], rejected or [], strict=False))
    shared = next((at for at, (one, other) in pairs if one != other), min(len(chosen[:-1]), len(rejected or [])))
    return chosen[:shared], chosen[shared:]


def _check_label(cells: Cells) -> None:
    label = cells.peek("label")
    if is_false(label):
        raise UnusableRow("its label marks a bad answer (if it means something else, pass --ignore-columns label)")
    if is_true(label):
        cells.take("label")


def _chat(cells: Cells, place: Place, context: list[Message], rest: list[Message], needs_template: bool = True) -> Chat:
    """A chat in which the assistant's messages among `rest` are scored."""
    _check_label(cells)
    messages = context + rest
    if (system := cells.text("system")).strip():
        if not messages or messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
        elif (own := messages[0]["content"]).strip() != system.strip():
            messages[0] = messages[0] | {"content": f"{system}\n\n{own}" if own.strip() else system}
    answers = [
        index
        for index, message in enumerate(messages)
        if index >= max(len(messages) - len(rest), 1)  # no prompt leads to a greeting that opens the chat
        and message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or "tool_calls" in message or "reasoning" in message)
    ]
    request = cells.parsed("user")  # OpenAI's preference rows keep the tools beside the messages
    listed = cells.take("tools"), cells.take("functions"), request.get("tools") if isinstance(request, dict) else None
    tools = [tool for value in listed if value for tool in read_tools(value)]
    return Chat(place, messages, answers, tools or None, needs_template)
