"""Renders a chat and finds its answers, with no help from the template.

The chat is rendered a second time with a marker in place of each answer. What stands between the markers is the
template's own text and the other messages; whatever the first rendering has in their place is the answers.
"""

import os

import jinja2
from transformers import PreTrainedTokenizerBase

from .examples import Chat
from .options import DataError

_MARKER = "\ue000answer\ue001"  # private-use characters


def render_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase) -> tuple[str, list[tuple[int, int]]]:
    """The text up to the last answer's end token, and the range of characters of each answer with its end token."""
    if not tokenizer.chat_template:
        raise DataError(
            f"{chat.place} is a chat, but the tokenizer has no chat template. Pass --chat-template with a Jinja "
            "file or with 'plain', or write the data as prompt and completion pairs."
        )
    messages = chat.messages[: chat.answers[-1] + 1]
    marked = [
        {"role": "assistant", "content": _MARKER} if index in chat.answers else message
        for index, message in enumerate(messages)
    ]
    try:
        text, skeleton = (
            str(tokenizer.apply_chat_template(each, tools=chat.tools, tokenize=False)) for each in (messages, marked)
        )
    except jinja2.TemplateError as error:
        raise DataError(f"{chat.place}: the chat template refuses this chat: {error}") from None

    opening, *gaps = skeleton.split(_MARKER)
    if len(gaps) != len(chat.answers):
        raise DataError(f"{chat.place}: the chat template leaves out or repeats answers. Use another template.")
    closing = gaps[-1].rstrip() or gaps[-1]
    spans, start = [], _shared_length(opening, text)
    for number, gap in enumerate(gaps, 1):
        # An answer may quote the text that follows it, so the search starts past the answer where that is verbatim.
        content = messages[chat.answers[number - 1]]["content"].strip()
        verbatim = text.find(content, start, start + len(content) + 16)
        end = (
            text.rfind(gap)
            if number == len(gaps)
            else text.find(gap, verbatim + len(content) if verbatim >= 0 else start)
        )
        if end < start:
            raise DataError(f"{chat.place}: the answers cannot be told apart under this chat template. Use another.")
        if not text[start:end].strip():
            raise DataError(f"{chat.place}: the chat template does not write tool calls. Use one that does.")
        spans.append((start, end + _shared_length(closing, gap)))
        start = end + len(gap)
    return text[: spans[-1][1]], spans


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  (these are not paths)
