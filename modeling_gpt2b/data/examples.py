"""The three kinds of example, and which of them a row holds."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from .options import DataError, ReadOptions

ROLES = ("system", "developer", "user", "assistant", "tool")


class Place(NamedTuple):
    source: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


class Text(NamedTuple):
    """A document, or one part of a document too long to hold at once."""

    place: Place
    text: str
    opens: bool = True
    closes: bool = True


class Pair(NamedTuple):
    place: Place
    prompt: str
    completion: str


class Chat(NamedTuple):
    place: Place
    messages: list[dict[str, Any]]
    answers: list[int]  # the messages to score
    tools: list[Any] | None = None


Example = Text | Pair | Chat


class Columns:
    """Finds the columns to read, ignoring letter case and surrounding space, and turns rows into examples."""

    def __init__(self, options: ReadOptions) -> None:
        layouts = [
            [(options.messages_column, "messages")],
            [(options.prompt_column, "prompt"), (options.completion_column, "completion")],
            [(options.text_column, "text")],
        ]
        named = [any(given for given, _ in layout) for layout in layouts]
        self._layouts = [
            {usual: (given or usual).strip().lower() for given, usual in layout}
            for layout, is_named in zip(layouts, named, strict=True)
            if is_named or not any(named)
        ]
        self._found: dict[tuple[str, ...], list[dict[str, str]]] = {}

    def find(self, names: Iterable[str]) -> list[dict[str, str]]:
        """The layouts that these column names complete, each as {meaning: column name}."""
        names = tuple(names)
        if names not in self._found:
            spelling = {name.strip().lower(): name for name in names}
            if len(self._found) > 1000:  # rows that all have different keys must not fill memory
                self._found.clear()
            self._found[names] = [
                {meaning: spelling[name] for meaning, name in layout.items()}
                for layout in self._layouts
                if spelling.keys() >= set(layout.values())
            ]
        return self._found[names]

    def missing(self, names: Iterable[str], place: Place) -> DataError:
        wanted = ", or ".join(" and ".join(map(repr, layout.values())) for layout in self._layouts)
        return DataError(
            f"{place}: no column to read. Expected {wanted}; found {str(list(names))[:200]}. Name yours with "
            "--text-column, --prompt-column and --completion-column, or --messages-column, or read the whole "
            "file as text with --format text."
        )

    def example(self, row: Any, place: Place) -> Example:
        if isinstance(row, str):
            return Text(place, _string(row, "text", place))
        if not isinstance(row, dict):
            raise DataError(f"{place}: a row must be an object or a string, not {str(row)[:60]}.")
        layouts = self.find(row)
        if not layouts:
            raise self.missing(row, place)
        layout = layouts[0]
        if len(layouts) > 1:  # a table that mixes kinds leaves the other kinds' cells empty
            layout = next((each for each in layouts if any(row[name] for name in each.values())), layout)
        if "text" in layout:
            return Text(place, _string(row[layout["text"]], layout["text"], place))
        if "messages" in layout:
            return _chat([], row[layout["messages"]], row, place)
        prompt, completion = row[layout["prompt"]], row[layout["completion"]]
        if isinstance(prompt, list):
            return _chat(prompt, completion, row, place)
        return Pair(place, _string(prompt, layout["prompt"], place), _string(completion, layout["completion"], place))


def _string(value: Any, column: str, place: Place) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise DataError(f"{place}: {column!r} must hold text, not {type(value).__name__} ({str(value)[:60]}).")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"{place}: {column!r} holds half a character, {value[error.start]!r}. Remove it.") from None
    return value


def _list(value: Any, what: str, place: Place) -> list[Any]:
    try:
        value = json.loads(value) if value and isinstance(value, str) else value or []
    except (RecursionError, ValueError) as error:
        raise DataError(f"{place}: the {what} are not valid JSON ({error}).") from None
    if not isinstance(value, list):
        raise DataError(f"{place}: the {what} must be a list, not {str(value)[:60]}.")
    return value


def _chat(context: list[Any], rest: Any, row: dict[str, Any], place: Place) -> Chat:
    messages = [_message(message, place) for message in context + _list(rest, "messages", place)]
    answers = [
        index
        for index, message in enumerate(messages)
        if index >= len(context)
        and message["role"] == "assistant"
        and message.get("weight") != 0  # OpenAI's mark for a turn that is not to be learned
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    return Chat(place, messages, answers, _list(row.get("tools"), "tools", place) or None)


def _message(message: Any, place: Place) -> dict[str, Any]:
    fields = {key.strip().lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
    role = str(fields.get("role")).strip().lower()
    if role not in ROLES or not fields.keys() & {"content", "tool_calls"}:
        raise DataError(
            f"{place}: a message needs a 'content' and a 'role' ({', '.join(ROLES)}); found {str(message)[:100]}."
        )
    present = {key: value for key, value in fields.items() if value is not None}
    return present | {"role": role, "content": _string(fields.get("content"), "content", place)}
