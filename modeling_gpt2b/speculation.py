"""More than one token for each pass over the weights: guess the next few, and score them all in one step.

The decoding loop does not know. It draws every token from that token's own logits, as always, and where it draws the
guess, the following logits are there already. So guesses change the speed and nothing else.
"""

from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.cache_utils import Cache

from .cpu_decoding import MAX_TOKENS, ReplayedSteps, can_replay
from .versions import CACHE_NAME

_GUESSES = MAX_TOKENS - 1
_LONGEST_MATCH = 16


class Drafter(Protocol):
    def guess(self, text: list[int]) -> list[int]:
        """The three tokens likely to follow `text`, which has grown since the last call, or none."""

    def learn(self, accepted: int) -> None:
        """Hear how many of the last guess were right."""


class ContextDrafter:
    """Guesses that the text goes on as it did after an earlier copy of its ending. Misses make it ask for more."""

    def __init__(self) -> None:
        self.places_after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # a token, or two
        self.indexed = 2
        self.shortest_match = 2

    def guess(self, text: list[int]) -> list[int]:
        for place in range(self.indexed, len(text)):
            for length in (1, 2):
                self.places_after[tuple(text[place - length : place])].append(place)
        self.indexed = max(self.indexed, len(text))
        places = self.places_after[tuple(text[-2:])] or self.places_after[tuple(text[-1:])]
        length, place = max(((_match_length(text, place), place) for place in places[-8:]), default=(0, 0))
        if length < self.shortest_match:
            return []
        # A copy that runs into the end of the text goes on repeating itself.
        return (text[place : place + _GUESSES] * _GUESSES)[:_GUESSES]

    def learn(self, accepted: int) -> None:
        self.shortest_match = 1 if accepted else min(self.shortest_match + 1, _LONGEST_MATCH)


def _match_length(text: list[int], place: int) -> int:
    """How many tokens before `place` equal the text's last ones."""
    length = 0
    while length < min(place, _LONGEST_MATCH) and text[place - 1 - length] == text[-1 - length]:
        length += 1
    return length


class ModelDrafter:
    """Guesses what a faster model, such as a quantized copy, finds most likely. It rests longer after each miss."""

    def __init__(self, steps: ReplayedSteps, prompt: list[int]) -> None:
        self.steps, self.read = steps, list(prompt)
        self.agreed = len(prompt)
        self.misses = self.rest = 0

    def guess(self, text: list[int]) -> list[int]:
        if not self.steps.snapshot.is_current():
            return []
        if self.rest:
            self.rest -= 1
            return []
        while self.agreed < min(len(self.read), len(text) - 1) and self.read[self.agreed] == text[self.agreed]:
            self.agreed += 1
        self.steps.rewind(len(self.read) - self.agreed)
        unread = text[self.agreed :]
        del self.read[self.agreed :]
        while len(unread) > MAX_TOKENS:
            self._read(unread[:MAX_TOKENS])
            del unread[:MAX_TOKENS]
        for token in unread[:-1]:
            self._read([token])
        guesses = unread[-1:]
        for _ in range(_GUESSES):
            guesses.append(int(self._read(guesses[-1:]).argmax()))
        return guesses[1:]

    def learn(self, accepted: int) -> None:
        self.misses = 0 if accepted else self.misses + 1
        self.rest = 0 if self.misses < 2 else 2 ** min(self.misses, 7)

    def _read(self, tokens: list[int]) -> Tensor:
        self.read += tokens
        return self.steps.run(torch.tensor([tokens]))[0, -1]


class SpeculativeSteps(ReplayedSteps):
    """Steps for a batch of one."""

    def __init__(self, prompt: list[int], drafter: Drafter, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.text, self.drafter = list(prompt), drafter
        self.guesses: list[int] = []
        self.accepted = 0

    def follow(self, tokens: Tensor) -> Tensor:
        self.text.append(int(tokens))
        if self.guesses[self.accepted : self.accepted + 1] == self.text[-1:]:
            self.accepted += 1
        else:
            self._settle()
            guesses = self.drafter.guess(self.text) if self.slot + MAX_TOKENS <= self.end else []
            self.logits = self.run(torch.tensor([self.text[-1:] + guesses]))
            self.guesses = guesses
        return self.logits[:, self.accepted]

    def finish(self) -> None:
        self._settle()
        super().finish()

    def _settle(self) -> None:
        """Take the guesses that were not drawn back out of the cache."""
        if self.guesses:
            self.rewind(len(self.guesses) - self.accepted)
            self.drafter.learn(self.accepted)
        self.guesses, self.accepted = [], 0


def steps_for_one_row(
    ids: Tensor, draft_model: Any, model: Any, cache: Cache, mask: Tensor | None, positions: Tensor, most: int
) -> SpeculativeSteps:
    """Steps that guess with `draft_model` where it can follow the text, and otherwise from the context."""
    prompt = ids[0].tolist()
    drafter: Drafter = ContextDrafter()
    if draft_model is not None and prompt and len(prompt) + most <= draft_model.config.max_position_embeddings:
        own = getattr(draft_model(ids, use_cache=True, logits_to_keep=1, return_dict=True), CACHE_NAME)
        if can_replay(draft_model, GenerationConfig(), own, None, most):
            drafter = ModelDrafter(
                ReplayedSteps(draft_model, own, None, torch.tensor([[len(prompt) - 1]]), most), prompt
            )
    return SpeculativeSteps(prompt, drafter, model, cache, mask, positions, most)
