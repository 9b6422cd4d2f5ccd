"""The three kinds of example."""

from typing import Any, NamedTuple

from .messages import Message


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
    row_goes_on: bool = False  # a long row was cut here


class Pair(NamedTuple):
    place: Place
    prompt: str
    completion: str


class Chat(NamedTuple):
    place: Place
    messages: list[Message]
    answers: list[int]  # the messages to score
    tools: list[Any] | None = None
    needs_template: bool = True  # false where the row has only a question and an answer, which any model can learn


Example = Text | Pair | Chat
