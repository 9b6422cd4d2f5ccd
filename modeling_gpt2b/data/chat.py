"""Turns a chat into documents in which each answer follows the very prompt that inference would give it.

An answer is what the template adds to the generation prompt, so the template needs no generation markers. Answers share
a document as long as each prompt goes on from the answer before it. Where the template rewrites earlier turns, as
Qwen3's drops their reasoning, the next answer starts a new document.
"""

import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .completeness import check_complete, marked_copy
from .examples import Chat
from .messages import END_THINK, REASONING_FIELDS, THINK, Message, has_reasoning, with_reasoning
from .options import DataError
from .template import ANSWER, QUESTION, ChatTemplate, TemplateRefusal
from .tokenizing import Span

MANY_ANSWERS = 6  # from here on, it pays not to render all that is before each answer
_SYSTEM, _REASONING = "gpt2bprobesystem", "gpt2bprobereasoning"
_PLACEHOLDER = re.compile(f"{_SYSTEM}|{QUESTION}|{ANSWER}")
_HIDDEN_END_THINK = "</\ufdd1think>"
_REASONING_IS_OFF = "the chat has reasoning, which the chat template's generation prompt turns off"
_EMPTY_REASONING = re.compile(rf"\A\s*{THINK}\s*{END_THINK}\n*")


class Document(NamedTuple):
    text: str
    answers: list[Span]  # ranges of characters


class _Pattern(NamedTuple):
    """How the template writes an ordinary chat: its own text around the messages."""

    before_system: str | None  # None if there is no system message
    exchanges: list[tuple[str, str, str, str]]  # up to the question; the prompt's end; before and after the answer


class ChatRenderer:
    """`check_length` raises for a text that is too long to keep."""

    def __init__(self, template: ChatTemplate, check_length: Callable[[str], None]) -> None:
        self.template, self._check_length = template, check_length
        self._patterns: dict[tuple[bool, int], _Pattern | None] = {}
        answer = {"role": "assistant", "content": ANSWER}
        try:
            self.probe_prompt = template.render(template.probe, add_generation_prompt=True)
            self._opening, found, closing = template.render([*template.probe, answer]).partition(ANSWER)
        except TemplateRefusal as error:
            raise DataError(
                f"The chat template fails on a question and its answer: {error.__cause__}. Mend it, or pass another as "
                "--chat-template."
            ) from None
        if not found or QUESTION not in self.probe_prompt:
            raise DataError("The chat template does not write the text of messages. Pass another as --chat-template.")

        # Some templates add the generation prompt to every rendering, and some have none at all.
        after_question = self.probe_prompt.rpartition(QUESTION)[2]
        turn_end = max(
            (name for name in template.control_names if after_question.startswith(name)), key=len, default=""
        )
        trailer = after_question[len(turn_end) :]
        self._trailer = trailer if turn_end and trailer.strip() and closing.endswith(trailer) else ""
        header = self._opening[len(self.probe_prompt) :] if self._opening.startswith(self.probe_prompt) else ""
        self._header = header if header.strip() and "add_generation_prompt" not in template.source else ""
        self._has_reasoning_field = False
        with suppress(TemplateRefusal):
            written = template.render([*template.probe, with_reasoning(answer, _REASONING)])
            self._has_reasoning_field = _REASONING in written

    def render(self, chat: Chat) -> list[Document]:
        """Raises `TemplateRefusal` unless the documents hold all of the chat, up to its last answer."""
        messages = [self.template.escape_message(message) for message in chat.messages[: chat.answers[-1] + 1]]
        if not chat.tools and (document := self._ordinary_document(messages, chat.answers)):
            return [document]
        tools = self.template.escape(chat.tools)
        has_many_answers = len(chat.answers) >= MANY_ANSWERS
        if has_many_answers and (document := self._document_by_excerpts(messages, chat.answers, tools)):
            documents, last_answers = [document], chat.answers[-1:]
        else:
            if has_many_answers:
                self._check_length("".join(self._prompt_and_answer(messages, chat.answers[-1], tools)))
            documents, last_answers = self._documents(messages, chat.answers, tools)
        marked, marked_tools = marked_copy(messages, tools)
        first = 0
        for document, last in zip(documents, last_answers, strict=True):
            marked_text = "".join(self._prompt_and_answer(marked, last, marked_tools))
            check_complete(document.text, marked_text, messages, range(first, last + 1), tools)
            first = last + 1
        return documents

    def _documents(
        self, messages: list[Message], answers: list[int], tools: list[Any] | None
    ) -> tuple[list[Document], list[int]]:
        """The documents, and the index of the last message in each."""
        documents: list[Document] = []
        last_answers: list[int] = []
        for index in answers:
            prompt, answer = self._prompt_and_answer(messages, index, tools)
            earlier = self._answers_within(prompt, documents[-1]) if documents else []
            if earlier:
                del documents[-1], last_answers[-1]
            documents.append(Document(prompt + answer, [*earlier, (len(prompt), len(prompt) + len(answer))]))
            last_answers.append(index)
        return documents, last_answers

    def _document_by_excerpts(
        self, messages: list[Message], answers: list[int], tools: list[Any] | None
    ) -> Document | None:
        """The one document of a long chat, in linear time. None if the template does not just append each turn.

        Each answer is rendered with only the chat's start and the answer before it, and the sum is checked.
        """
        start = messages[: answers[0]]
        opening, answer = self._prompt_and_answer(messages, answers[0], tools)
        parts, length, spans = [opening], len(opening), []
        for earlier, index in itertools.pairwise(answers):
            before = Document(opening + answer, [(len(opening), len(opening) + len(answer))])
            excerpt = start + messages[earlier : index + 1]
            try:
                prompt, answer = self._prompt_and_answer(excerpt, len(excerpt) - 1, tools)
            except TemplateRefusal:
                return None
            if not (found := self._answers_within(prompt, before)):
                return None
            spans.append((length, length + found[0][1] - len(opening)))
            parts.append(prompt[len(opening) :])
            length += len(parts[-1])
        prompt, answer = self._prompt_and_answer(messages, answers[-1], tools)
        return Document(prompt + answer, [*spans, (length, length + len(answer))]) if prompt == "".join(parts) else None

    def _answers_within(self, prompt: str, document: Document) -> list[Span]:
        """Where `prompt` holds the document's answers. Nowhere, if the template has rewritten any of the document."""
        start = document.answers[-1][0]
        answer = document.text[start:]
        # Only a chat's last answer gets an empty reasoning block from Qwen3, and a second end token from Phi-3.
        forms = [answer, _EMPTY_REASONING.sub("", answer)]
        shorter = answer.removesuffix(self.template.tokenizer.eos_token).rstrip()
        if shorter.endswith(tuple(self.template.control_names)):
            forms.append(shorter)
        kept = next((form for form in forms if prompt.startswith(document.text[:start] + form)), None)
        return [*document.answers[:-1], (start, start + len(kept))] if kept else []

    def _prompt_and_answer(self, messages: list[Message], index: int, tools: list[Any] | None) -> tuple[str, str]:
        message = self._place_reasoning(messages[index])
        prompt = self._render(messages[:index], tools, add_generation_prompt=True)
        is_reasoned = has_reasoning(message)
        if is_reasoned and prompt.rstrip().endswith(END_THINK):
            raise TemplateRefusal(_REASONING_IS_OFF)
        if not self._has_reasoning_field:  # R1's template would cut the reasoning even from the answer itself
            message = message | {"content": message["content"].replace(END_THINK, _HIDDEN_END_THINK, 1)}
        text = self._render([*messages[:index], message], tools)
        answer = (
            text[len(prompt) :] if text.startswith(prompt) else self._answer_by_itself(message, prompt, is_reasoned)
        )
        answer = answer.removesuffix(self._trailer)
        if self._header and answer.startswith(self._header):
            prompt, answer = prompt + self._header, answer[len(self._header) :]
        content = messages[index]["content"].strip()
        is_closed = not (content and answer.rstrip().endswith(content))
        return prompt, answer.rstrip() if is_closed else answer

    def _answer_by_itself(self, message: Message, prompt: str, is_reasoned: bool) -> str:
        """The answer, where the template does not write it after the generation prompt.

        Mistral's moves the system message, R1's prompt opens a reasoning block, and Gemma's holds an empty one.
        """
        text = self._render([*self.template.probe, message], None)
        if text.startswith(self.probe_prompt):
            return text[len(self.probe_prompt) :]
        shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([text, self.probe_prompt]))  # noqa: RUF071 (no paths)
        answer = text[len(shared) :]
        if prompt.rstrip().endswith(THINK):
            answer = answer.lstrip().removeprefix(THINK).lstrip("\n")
            return answer if END_THINK in answer else f"\n{END_THINK}\n\n{answer}"
        if is_reasoned:
            raise TemplateRefusal(_REASONING_IS_OFF)
        if not shared.startswith(self._opening.rstrip()):
            raise TemplateRefusal("the chat template opens an answer differently from its generation prompt")
        return answer

    def _render(self, messages: list[Message], tools: list[Any] | None, **variables: Any) -> str:
        return self.template.render(messages, tools, **variables).replace(_HIDDEN_END_THINK, END_THINK)

    def _place_reasoning(self, message: Message) -> Message:
        """Moves an answer's reasoning to where the template looks for it: its own field, or tags in the content."""
        if "reasoning" in message and not self._has_reasoning_field and "think>" in self.template.source:
            content = f"{THINK}\n{message['reasoning'].strip()}\n{END_THINK}\n\n{message['content']}"
            return {key: value for key, value in message.items() if key not in REASONING_FIELDS} | {"content": content}
        reasoning, found, content = message["content"].partition(END_THINK)
        if found and "reasoning" not in message and self._has_reasoning_field and END_THINK in self._opening:
            reasoning = reasoning.lstrip().removeprefix(THINK).strip("\n")
            return with_reasoning(message, reasoning) | {"content": content.lstrip("\n")}
        return message

    def _ordinary_document(self, messages: list[Message], answers: list[int]) -> Document | None:
        """The quick way for plain turns that alternate: fill in the template's pattern, and check the result.

        That takes two renderings however long the chat is, where `_documents` takes two for each answer.
        """
        has_system = messages[0]["role"] == "system"
        count, turns = len(messages[has_system:]) // 2, messages[has_system:]
        if [message["role"] for message in turns] != ["user", "assistant"] * count or any(
            "tool_calls" in message or "reasoning" in message or END_THINK in message["content"] for message in messages
        ):
            return None
        key = has_system, min(count, 3)  # the first exchange, one in the middle, and the last
        if key not in self._patterns:
            self._patterns[key] = self._find_pattern(*key)
        if not (pattern := self._patterns[key]):
            return None
        prompt, text = self._render(messages[:-1], None, add_generation_prompt=True), self._render(messages, None)
        contents = [message["content"] for message in messages]
        for written in (contents, [content.strip() for content in contents]):
            document = _fill(pattern, written)
            if text.startswith(document.text) and prompt + self._header == document.text[: document.answers[-1][0]]:
                return document._replace(answers=[document.answers[(index - has_system) // 2] for index in answers])
        return None

    def _find_pattern(self, has_system: bool, count: int) -> _Pattern | None:
        messages = [{"role": "system", "content": _SYSTEM}] * has_system
        messages += [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}] * count
        try:
            (document, *others), _ = self._documents(messages, list(range(has_system + 1, len(messages), 2)), None)
        except TemplateRefusal:
            return None
        if others or _PLACEHOLDER.findall(document.text) != [message["content"] for message in messages]:
            return None
        start, found, _ = document.text.partition(_SYSTEM)
        position, exchanges = len(start + found) if found else 0, []
        for first, end in document.answers:
            before, _, after = document.text[position:first].partition(QUESTION)
            opening, _, closing = document.text[first:end].partition(ANSWER)
            exchanges.append((before, after, opening, closing))
            position = end
        return _Pattern(start if found else None, exchanges)


def _fill(pattern: _Pattern, contents: list[str]) -> Document:
    parts = [] if pattern.before_system is None else [pattern.before_system + contents[0]]
    turns, length, answers = contents[len(parts) :], len("".join(parts)), []
    for at in range(0, len(turns), 2):
        before, after, opening, closing = pattern.exchanges[-1 if at + 2 == len(turns) else min(at, 1)]
        prompt, answer = before + turns[at] + after, opening + turns[at + 1] + closing
        answers.append((length + len(prompt), length + len(prompt) + len(answer)))
        parts += prompt, answer
        length = answers[-1][1]
    return Document("".join(parts), answers)
