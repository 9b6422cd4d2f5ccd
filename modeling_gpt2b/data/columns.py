"""Which columns of a row to read, and the example that they make."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .examples import Chat, Example, Pair, Place, Text
from .messages import (
    REASONING_FIELDS,
    ROLES,
    Message,
    UnusableRow,
    has_reasoning,
    is_false,
    read_list,
    read_messages,
    read_text,
    read_tools,
    with_reasoning,
)
from .options import DataError, ReadOptions, Tally

# What each meaning may be called, the likeliest name first.
_NAMES = {
    "text": ("text",),
    "prompt": ("prompt",),
    "completion": ("completion",),
    "messages": ("messages", "conversations", "conversation"),
    "user": ("instruction", "question", "prompt", "query", "problem", "user", "human", "input"),
    "assistant": ("chosen", "preferred_output", "output", "response", "completion", "assistant", "solution", "answer"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "input": ("input",),
    "context": ("context",),
    "history": ("history",),
    "reasoning": REASONING_FIELDS,
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools",),
    "functions": ("functions",),
    "label": ("label",),
}
_OF_ANY_CHAT = ("system", "tools", "functions", "label")
# For each kind of row, the columns that it needs and those that it may have.
_KINDS = {
    "messages": (("messages",), ("chosen", *_OF_ANY_CHAT)),
    "pair": (("prompt", "completion"), _OF_ANY_CHAT),
    "question": (("user", "assistant"), ("input", "context", "history", "reasoning", "rejected", *_OF_ANY_CHAT)),
    "text": (("text",), ()),
    "preference": (("chosen",), ("rejected", *_OF_ANY_CHAT)),
}
_MESSAGES_AS_JSON = re.compile(rf'(?is)\s*(\[\s*)?\{{.*"(role|from)"\s*:\s*"({"|".join(ROLES)})"')
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # Anthropic's preference data is written so


class Layout(NamedTuple):
    kind: str
    needed: tuple[str, ...]  # column names, as the file spells them
    columns: dict[str, str]  # by meaning: those and the optional ones


class Columns:
    """Finds the columns to read, ignoring letter case and surrounding space, and turns rows into examples.

    Without `for_chat_model`, a row's `text` goes before its question and answer.
    """

    def __init__(self, options: ReadOptions, tally: Tally, for_chat_model: bool = False) -> None:
        flags = ("text", "prompt", "completion", "messages", "user", "assistant")
        named = {meaning: name for meaning in flags if (name := getattr(options, f"{meaning}_column"))}
        self._names = _NAMES | {meaning: (name.strip().lower(),) for meaning, name in named.items()}
        self._kinds = [kind for kind, (needed, _) in _KINDS.items() if not named or named.keys() & needed]
        if not for_chat_model:
            self._kinds.sort(key=lambda kind: kind in ("question", "preference"))
        self._ignored = {name.strip().lower() for name in options.ignore_columns or []}
        self._found: dict[tuple[str, ...], list[Layout]] = {}
        self.tally = tally

    def find(self, names: Iterable[str]) -> list[Layout]:
        """The layouts that these column names complete."""
        names = tuple(names)
        if names not in self._found:
            if len(self._found) > 1000:  # rows that all have different keys must not fill memory
                self._found.clear()
            self._found[names] = [layout for kind in self._kinds if (layout := self._layout(kind, names))]
        return self._found[names]

    def missing(self, names: Iterable[str], place: Place) -> DataError:
        kinds = (kind for kind in self._kinds if kind != "preference")
        wanted = ", or ".join(" and ".join(map(self._usual_name, _KINDS[kind][0])) for kind in kinds)
        return DataError(
            f"{place}: no column to read. Expected {wanted}; found {str(list(names))[:200]}. Name yours with "
            "--text-column, --messages-column, --user-column and --assistant-column (a chat), or --prompt-column and "
            "--completion-column (joined as they are), or read the whole file as text with --format text."
        )

    def examples(self, row: Any, place: Place, is_table: bool = False) -> Sequence[Example]:
        """The row's example, or none if it is skipped. Where `is_table`, lists are written as JSON in text."""
        layouts = self.find(row) if isinstance(row, dict) else []
        if isinstance(row, dict) and not layouts:
            raise self.missing(row, place)
        try:
            if isinstance(row, str):
                return [Text(place, read_text(row, "text"))]
            if not layouts:
                raise DataError(f"a row must be an object or a string, not {str(row)[:60]}.")
            layout = layouts[0]
            if len(layouts) > 1:  # a table that mixes kinds leaves the other kinds' cells empty
                layout = next((each for each in layouts if _is_filled(each, row)), layout)
            example: Example
            used: Collection[str] = layout.needed
            if layout.kind == "text":  # pretraining reads billions of these, so they take the short way
                example = Text(place, read_text(row[layout.needed[0]], layout.needed[0]))
            else:
                cells = _Cells(row, layout.columns, is_table)
                example, used = _READERS[layout.kind](cells, place), cells.used
        except UnusableRow as reason:
            self.tally.skip(str(reason), place)
            return []
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        for name in row:
            if name not in used and row[name] not in (None, "", []):
                self.tally.leave_unused(name)
        return [example]

    def _layout(self, kind: str, names: tuple[str, ...]) -> Layout | None:
        free = {key: name for name in names if (key := name.strip().lower()) not in self._ignored}
        needed, optional = _KINDS[kind]
        columns = {}
        for meaning in needed + optional:
            if (name := next((name for name in self._names[meaning] if name in free), None)) is not None:
                columns[meaning] = free.pop(name)
            elif meaning in needed:
                return None
        return Layout(kind, tuple(columns[meaning] for meaning in needed), columns)

    def _usual_name(self, meaning: str) -> str:
        names = self._names[meaning]
        return repr({"user": "question", "assistant": "answer"}.get(meaning, names[0]) if names[1:] else names[0])


class _Cells:
    """A row's values by meaning. It remembers which columns were read."""

    def __init__(self, row: dict[str, Any], columns: dict[str, str], is_table: bool) -> None:
        self._row, self._columns, self._is_table = row, columns, is_table
        self.used: set[str] = set()

    def peek(self, meaning: str) -> Any:
        return self._row[self._columns[meaning]] if meaning in self._columns else None

    def take(self, meaning: str) -> Any:
        if meaning in self._columns:
            self.used.add(self._columns[meaning])
        return self.peek(meaning)

    def text(self, meaning: str) -> str:
        value = self.take(meaning)
        is_number = type(value) in (int, float)  # a table would hold it as text
        name = self._columns.get(meaning, meaning)
        if meaning in ("input", "context", "system") and isinstance(value, list | dict):
            raise DataError(f"{name!r} must hold text. To train without it, pass --ignore-columns {name}.")
        return read_text(str(value) if is_number else value, name)

    def messages(self, meaning: str) -> list[Message] | None:
        """The cell's messages, or None if it holds plain text. This does not mark the column as read."""
        value = self.peek(meaning)
        if self._is_table and value and _MESSAGES_AS_JSON.match(value):
            with suppress(RecursionError, ValueError):  # then it is text that merely looks like messages
                return _messages_in(json.loads(value))
        return _messages_in(value)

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


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _is_filled(layout: Layout, row: dict[str, Any]) -> bool:
    if layout.kind == "messages" and layout.needed[0].strip().lower() == "conversation":  # often only an id
        return _is_list(row[layout.needed[0]])
    return any(row[name] for name in layout.needed)


def _read_conversation(cells: _Cells, place: Place) -> Example:
    messages = read_messages(read_list(cells.take("messages"), "messages"))
    if cells.peek("chosen") and messages and messages[-1]["role"] != "assistant":
        return _chat(cells, place, messages, cells.turns("chosen", "assistant"))
    return _chat(cells, place, [], messages)


def _read_pair(cells: _Cells, place: Place) -> Example:
    if cells.messages("prompt") is None and cells.messages("completion") is None:
        _check_label(cells)
        return Pair(place, cells.text("prompt"), cells.text("completion"))
    return _chat(cells, place, *_without_repeat(cells.turns("prompt", "user"), cells.turns("completion", "assistant")))


def _read_question(cells: _Cells, place: Place) -> Example:
    question, answer = cells.turns("user", "user"), cells.turns("assistant", "assistant")
    is_plain = cells.messages("user") is None and cells.messages("assistant") is None
    if cells.messages("user") is None:
        parts = question[0]["content"], cells.text("input"), cells.text("context")
        question[0]["content"] = "\n\n".join(part for part in parts if part.strip())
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


def _is_prose(value: Any) -> bool:
    """Some datasets have a column named `reasoning` that only says whether the answer holds any."""
    return isinstance(value, str) and value.strip().lower() not in ("", "on", "off", "true", "false")


def _read_history(cells: _Cells) -> list[Message]:
    if not _is_list(cells.peek("history")):
        return []
    history = read_list(cells.take("history"), "turns of the history")
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):  # Alpaca's, as LLaMA-Factory writes it
        roles = "user", "assistant"
        history = [{"role": roles[side], "content": pair[side]} for pair in history for side in (0, 1)]
    return read_messages(history)


def _read_preference(cells: _Cells, place: Place) -> Example:
    """A row whose `chosen` holds the prompt too."""
    if cells.messages("chosen") is not None:
        return _chat(cells, place, *_split_at_choice(cells.turns("chosen", "assistant"), cells.messages("rejected")))
    before, *turns = _SPEAKER.split("\n\n" + cells.text("chosen").lstrip())
    if before:
        return Text(place, cells.text("chosen"))
    messages = read_messages([{"role": turns[at], "content": turns[at + 1]} for at in range(0, len(turns), 2)])
    return _chat(cells, place, messages[:-1], messages[-1:], needs_template=False)


_READERS = {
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


def _check_label(cells: _Cells) -> None:
    label = cells.peek("label")
    if is_false(label):
        raise UnusableRow("its label marks a bad answer (if it means something else, pass --ignore-columns label)")
    if str(label).strip().lower() in ("true", "1", "1.0", "yes"):
        cells.take("label")


def _chat(
    cells: _Cells, place: Place, context: list[Message], rest: list[Message], needs_template: bool = True
) -> Chat:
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
    request = cells.peek("user")  # OpenAI's preference rows keep the tools beside the messages
    listed = cells.take("tools"), cells.take("functions"), request.get("tools") if isinstance(request, dict) else None
    tools = [tool for value in listed if value for tool in read_tools(value)]
    return Chat(place, messages, answers, tools or None, needs_template)


def from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, as nulls. Templates would write those."""
    return {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        kept = ("content",) if "role" in value else ()  # a message may well have none
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
