"""Messages and tools, from the forms that people store to the one that chat templates read."""

from typing import Any

from .options import DataError
from .values import JSON, json_text, number_as_text, without_nan

Message = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "observation", "ipython"), "tool"),
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each is what some template reads
KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "weight", *REASONING_FIELDS}
_CONTENT_FIELDS = ("content", "value", "text", "refusal")
_SCORE_FIELDS = ("weight", "loss", "train")  # OpenAI's, ms-swift's and Axolotl's marks for a turn not to be learned
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


class UnusableRow(DataError):
    """The row is well formed, and nothing is to be learned from it. The message is the reason."""


def is_false(value: Any) -> bool:
    """False or zero, as JSON or a table's cell spells it."""
    return str(value).strip().lower() in ("false", "0", "0.0", "no")


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "1", "1.0", "yes")


def read_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        if without_nan(value) is None:
            return ""
        raise DataError(f"{what!r} must hold text, not {type(value).__name__} ({str(value)[:60]}).")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"{what!r} holds half a character, {value[error.start]!r}. Remove it.") from None
    return value


def read_list(value: Any, what: str) -> list[Any]:
    value = _parsed(value, what) or []
    if not isinstance(value, list):
        raise DataError(f"the {what} must be a list, not {str(value)[:60]}.")
    return value


def read_messages(values: list[Any]) -> list[Message]:
    """Each has a `role` and a text as `content`. Calls are `tool_calls`, with an object as their arguments."""
    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for number, value in enumerate(values):
        message = _read_message(value, number)
        if message["role"] != "tool":
            unanswered = list(message.get("tool_calls", []))
        elif unanswered and "id" in (call := unanswered.pop(0)):  # older formats pair them by order alone
            message.setdefault("tool_call_id", call["id"])
        messages.append(message)
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Definitions as {"type": "function", "function": {...}}."""
    tools = []
    for each in read_list(value, "tools"):
        tool = _parsed(each, "tools")
        function = tool.get("function") or tool if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise DataError(f"a tool must be an object with a 'name'; found {str(tool)[:100]}.")
        function = {key: item for key, item in function.items() if key != "type" and item is not None}
        if "parameters" in function:
            function["parameters"] = _parsed(function["parameters"], "tool's parameters")
        tools.append({"type": "function", "function": function})
    return tools


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(REASONING_FIELDS, read_text(reasoning, "reasoning"))


def has_reasoning(message: Message) -> bool:
    """In its own field, or in tags at the start of the content."""
    reasoning, found, _ = message["content"].partition(END_THINK)
    return bool(message.get("reasoning") or (found and reasoning.strip().removeprefix(THINK)))


def _parsed(value: Any, what: str) -> Any:
    """Tables, and OpenAI's tool calls, hold JSON as text."""
    try:
        return (JSON.decode(value) if value.strip() else None) if isinstance(value, str) else value
    except (RecursionError, ValueError) as error:
        raise DataError(f"the {what} are not valid JSON ({error}).") from None


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Removes and returns the first of these fields that holds something."""
    return next((fields.pop(name) for name in names if fields.get(name) not in (None, "", [])), None)


def _read_message(value: Any, number: int) -> Message:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _parsed(value, "messages")
    given = {key.strip().lower(): without_nan(item) for key, item in value.items()} if isinstance(value, dict) else {}
    fields = {key: item for key, item in given.items() if item is not None}
    speaker = str(_take(fields, ("role", "from"))).strip().lower()
    role = ROLES.get(speaker)
    if not role or not given.keys() & {*_CONTENT_FIELDS, *REASONING_FIELDS, "tool_calls", "function_call"}:
        raise DataError(
            "a message needs a 'content' and a 'role' (system, developer, user, assistant or tool), or ShareGPT's "
            f"'value' and 'from'; found {str(value)[:100]}."
        )
    content = _take(fields, _CONTENT_FIELDS)
    calls = [_read_call(call) for call in read_list(fields.pop("tool_calls", None), "tool calls")]
    older = fields.pop("function_call", None)
    if speaker == "function_call":
        older, content = content, None
    if older := _parsed(older, "tool calls"):  # these have no id, and Mistral's template wants one of nine characters
        for call in older if isinstance(older, list) else [older]:
            calls.append({"id": f"c{number:05}{len(calls):03}"} | _read_call(call))
    text, thoughts = _read_content(content, role)
    reasoning = read_text(_take(fields, REASONING_FIELDS), "reasoning") + thoughts
    is_unscored = is_false(_take(fields, _SCORE_FIELDS))

    message = {key: item for key, item in fields.items() if item != ""} | {"role": role, "content": text}
    if calls:
        message["tool_calls"] = calls
    if is_unscored:
        message["weight"] = 0
    return with_reasoning(message, reasoning) if reasoning.strip() else message


def _read_content(content: Any, role: str) -> tuple[str, str]:
    """The text, and the reasoning that is among its parts."""
    if content is None or isinstance(content, str):
        return read_text(content, "content"), ""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in parts):
        return read_text(json_text(content), "content"), ""  # a result that was left an object
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        if not isinstance(part, dict):
            texts.append(read_text(number_as_text(part), "content"))
            continue
        kind = part.get("type") or ("text" if "text" in part else None)
        if not isinstance(kind, str):
            raise DataError(f"a part of a message needs a 'type'; found {str(part)[:100]}.")
        if kind not in (*_TEXT_PARTS, *REASONING_FIELDS):
            raise UnusableRow(f"a message holds a part that is not text ({kind[:30]!r})")
        text = next((part[name] for name in (kind, "text", "content", "value") if part.get(name) is not None), None)
        if text is None:
            raise DataError(f"a part of a message needs a 'text'; found {str(part)[:100]}.")
        (texts if kind in _TEXT_PARTS else thoughts).append(read_text(number_as_text(text), "content"))
    return "".join(texts), "".join(thoughts)


def _read_call(value: Any) -> dict[str, Any]:
    call = _parsed(value, "tool calls")
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"a tool call must be an object with a 'name'; found {str(call)[:100]}.")
    if unknown := {key for key, item in function.items() if item} - {"name", "arguments", "parameters", "id", "type"}:
        raise DataError(f"a tool call holds a 'name' and its 'arguments', not {min(unknown)!r}.")
    what = f"arguments of {function['name']!r}"
    arguments = _parsed(function.get("arguments") or function.get("parameters"), what) or {}
    if not isinstance(arguments, dict):
        raise DataError(f"the {what} must be a JSON object, not {str(arguments)[:60]}.")
    identity = {"id": str(call["id"])} if without_nan(call.get("id")) not in (None, "") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
