"""Checks that a template wrote all of a chat. Templates leave out what they do not know, and say nothing.

Looking for the text is not enough, since a tool's result often recurs in the answer. So the chat is also rendered with
a mark of its own on each part.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from .messages import END_THINK, THINK, Message, with_reasoning
from .options import DataError
from .template import TemplateRefusal

_MARK = re.compile(r"gpt2bmark[\w-]+?x")
_TOOLS = -1  # in place of a message's index


def marked_copy(messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
    marked = []
    for index, message in enumerate(messages):
        copy = dict(message)
        if message["content"].strip():
            copy["content"] = message["content"] + _mark(index, "content")
        if message.get("reasoning"):
            copy = with_reasoning(copy, message["reasoning"] + _mark(index, "reasoning"))
        if "tool_calls" in message:
            copy["tool_calls"] = [_marked(call, index, number) for number, call in enumerate(message["tool_calls"])]
        marked.append(copy)
    return marked, tools and [_marked(tool, _TOOLS, number) for number, tool in enumerate(tools)]


def check_complete(
    text: str, marked_text: str, messages: list[Message], indices: range, tools: list[Any] | None
) -> None:
    """Raises unless `text` holds the tools and these messages. `marked_text` is the same of `marked_copy`."""

    written = set(_MARK.findall(marked_text))

    def check(what: str, marks: list[str], parts: Any) -> None:
        if not written.issuperset(marks):
            raise TemplateRefusal(f"the chat template leaves out {what}; --chat-template plain writes everything")
        if not all(_holds(text, part) for part in _strings(parts)):
            raise TemplateRefusal(f"the chat template changes {what}")

    listed = {index: messages[index].get("tool_calls") for index in indices} | {_TOOLS: tools}
    for index, entries in listed.items():
        what = "tool definitions" if index == _TOOLS else "tool calls"
        if entries and _mark(index, 0) not in written:
            raise ToolsUnsupported(
                f"the chat template does not write {what}. Pass --chat-template with a Jinja file that does, or with "
                "'plain'."
            )
        for number, entry in enumerate(entries or []):
            function = entry["function"]
            marks = [_mark(index, number), *(_mark(index, number, at) for at in range(len(_arguments(function))))]
            check(f"some of the {what}", marks, _definition(function) if index == _TOOLS else function["arguments"])
    for index in indices:
        message = messages[index]
        if message.get("reasoning"):
            check("reasoning", [_mark(index, "reasoning")], message["reasoning"])
        if content := message["content"].strip():
            parts = content.removeprefix(THINK).split(END_THINK, 1) if message["role"] == "assistant" else content
            what = "the text beside a tool call" if "tool_calls" in message else f"a message of role {message['role']}"
            check(what, [_mark(index, "content")], parts)


class ToolsUnsupported(DataError):
    """The template has no place for tools. Skipping those rows would leave out the very thing to be learned."""


def _mark(*place: object) -> str:
    return f"gpt2bmark{'_'.join(map(str, place))}x"


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments")
    return arguments if isinstance(arguments, dict) else {}


def _marked(entry: dict[str, Any], index: int, number: int) -> dict[str, Any]:
    """A call or a definition, with a mark on its name and on the name of each argument."""
    function = entry["function"] | {"name": entry["function"]["name"] + _mark(index, number)}
    if arguments := _arguments(function):
        function["arguments"] = {key + _mark(index, number, at): arguments[key] for at, key in enumerate(arguments)}
    return entry | {"function": function}


def _definition(function: dict[str, Any]) -> list[Any]:
    """What the author of a tool wrote. Templates each have their own notation for the schema around it."""
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    properties = properties if isinstance(properties, dict) else {}
    schemas = [schema for schema in properties.values() if isinstance(schema, dict)]
    return [function.get("description"), *properties, *(schema.get("description") for schema in schemas)]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def _holds(text: str, part: str) -> bool:
    """Whether `part` is in `text`, as it is or within a quoted string."""
    if part in text:
        return True
    quoted = (json.dumps(part, ensure_ascii=False), json.dumps(part), repr(part))
    unescaped = text.replace("\\", "")
    return any(form.replace("\\", "") in unescaped for form in (part, *(each[1:-1] for each in quoted)))
