"""A tokenizer's chat template, applied so that a message's text stays text. `train`, `chat` and `serve` share it.

Transformers' `sanitize_control_tokens` is not used: 5.17 lacks it, it leaves the keys of tool arguments alone, and it
gives no offsets to find an answer by.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from .messages import END_THINK, THINK, Message
from .options import DataError
from .tokenizing import ESCAPE, Backends, Span, leading_ids

QUESTION, ANSWER = "gpt2bprobequestion", "gpt2bprobeanswer"

_REASONING = (
    "{% if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}"
)
# Needs no new tokens, so it suits a base model.
PLAIN_CHAT_TEMPLATE = (
    "{% if tools %}Tools:\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n" + _REASONING + "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ '\n' if message.content or not loop.first }}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
# For a model that has no template.
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: " + _REASONING + "{{ message.content | trim }}"
    "{{ '\n' if add_generation_prompt or not loop.last }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


class TemplateRefusal(DataError):
    """The chat template cannot write this conversation."""


class ChatTemplate:
    """Escape the messages, render them, and tokenize the result. `prompt_ids` does all three."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, backends: Backends | None = None) -> None:
        self.tokenizer, self._backends = tokenizer, backends
        self._override = None if tokenizer.chat_template else _TRANSCRIPT
        self.source = str(self._override or tokenizer.chat_template)
        self.leading_ids = leading_ids(tokenizer) if self._override else []  # a template writes its own BOS

    def prompt_ids(self, messages: list[Message], tools: list[Any] | None = None, **variables: Any) -> list[int]:
        """The tokens after which the model writes its reply. `variables` go to the template."""
        escaped = [self.escape_message(message) for message in messages]
        variables = {
            name: value if name == "chat_template" else self.escape(value) for name, value in variables.items()
        }
        text = self.render(escaped, self.escape(tools), **{"add_generation_prompt": True} | variables)
        if ESCAPE in text:
            return self.leading_ids + self.tokenize(text)[0]
        return self.leading_ids + self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def escape(self, value: Any) -> Any:
        """A copy in which no string holds the name of a control token."""
        if isinstance(value, str):
            value = self._control_pattern.sub(lambda name: ESCAPE.join(name[0]), value)
            # The template could complete a name that the text only begins, as Qwen's does by adding ">".
            return value[:-1] + ESCAPE + value[-1] if value.endswith(self._beginnings.get(value[-2:], ())) else value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def escape_message(self, message: Message) -> Message:
        escaped = {key: value if key == "role" else self.escape(value) for key, value in message.items()}
        role, content = message["role"], message.get("content")
        escaped["role"] = "system" if role == "developer" and role not in self.source else self.escape(role)
        if role == "assistant" and isinstance(content, str) and END_THINK in content:
            # The tags around an answer's reasoning are markup, also where they are special tokens.
            reasoning, _, rest = content.partition(END_THINK)
            opening = reasoning[: reasoning.index(THINK) + len(THINK)] if reasoning.lstrip().startswith(THINK) else ""
            escaped["content"] = opening + self.escape(reasoning[len(opening) :]) + END_THINK + self.escape(rest)
        return escaped

    def render(self, messages: list[Message], tools: list[Any] | None = None, **variables: Any) -> str:
        variables.setdefault("chat_template", self._override)
        apply = partial(self.tokenizer.apply_chat_template, tools=tools, tokenize=False, **variables)
        try:
            try:
                text = str(apply(messages))
            except TypeError:  # DeepSeek's templates join a call's arguments to a string
                text = str(apply([_with_json_arguments(message) for message in messages]))
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusal(f"the chat template refuses this chat ({str(error)[:160]})") from error
        return text.replace(ascii(ESCAPE)[1:-1], ESCAPE)  # as a template's JSON or repr() spells it

    def tokenize(self, text: str, continues: bool = False) -> tuple[list[int], list[Span]]:
        self._backends = self._backends or Backends(self.tokenizer)
        return self._backends.encode_escaped(text, self.control_names, continues)

    @cached_property
    def probe(self) -> list[Message]:
        """The shortest conversation that the template takes as a prompt."""
        question = {"role": "user", "content": QUESTION}
        try:
            self.render([question], add_generation_prompt=True)
        except TemplateRefusal:
            return [{"role": "system", "content": "Be brief."}, question]
        return [question]

    @cached_property
    def control_names(self) -> frozenset[str]:
        """The special tokens, and the other added tokens that open or end a turn, such as DeepSeek's <｜User｜>.

        Markup within a turn, such as Qwen's <think> and <tool_call>, is for messages to use.
        """
        turns = ""
        with suppress(TemplateRefusal):
            exchange = [*self.probe, {"role": "assistant", "content": ANSWER}, self.probe[-1]]
            turns = self.render(exchange, add_generation_prompt=True)

        def delimits_turns(name: str) -> bool:
            if re.fullmatch(r"<[|｜].+[|｜]>", name):
                return name in turns or name in self.source or name[2:-2] in ("system", "tool")
            return name[0] in "<[" and name in turns and name not in (THINK, END_THINK)

        added = self.tokenizer.added_tokens_decoder.values()
        names = {token.content for token in added if token.special or delimits_turns(token.content)}
        return frozenset(names.union(self.tokenizer.all_special_tokens))

    @cached_property
    def _beginnings(self) -> dict[str, tuple[str, ...]]:
        """The unfinished names of control tokens, by their last two characters."""
        beginnings = defaultdict(set)
        for name in self.control_names:
            for length in range(2, len(name)):
                beginnings[name[length - 2 : length]].add(name[:length])
        return {ending: tuple(names) for ending, names in beginnings.items()}

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.control_names, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _with_json_arguments(message: Message) -> Message:
    def written(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": written(call["function"])} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message
