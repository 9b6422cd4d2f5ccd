"""From examples to token ids, with the tokens to score marked."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from .chat import render_chat
from .examples import Chat, Example, Pair, Text
from .options import DataError, Tally

UNSCORED = 1 << 31  # set on the id of a token that is context only
BATCH_CHARACTERS = 1 << 20


class _Batch(NamedTuple):
    examples: list[Example]
    texts: list[str]
    answers: list[list[tuple[int, int]]]  # of each chat, as ranges of characters


class Tokens(NamedTuple):
    ids: list[int]
    opens: bool  # whether a document starts here
    whole: bool  # whether it must stay in one window


class Encoder:
    """`max_length` is the longest pair or chat to keep; `end_text` adds EOS to plain text, as answers always get."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int | None, end_text: bool = True) -> None:
        if tokenizer.eos_token_id is None:
            raise DataError("The tokenizer has no end token to close documents with. Set its eos_token.")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise DataError(f"{type(tokenizer).__name__} has no tokenizer.json. Use a tokenizer that has one.")
        self.tokenizer, self.max_length, self.end_text = tokenizer, max_length, end_text
        self._eos: int = tokenizer.eos_token_id
        definition = tokenizer.backend_tokenizer.to_str()
        self.settings = (definition, tokenizer.chat_template, tokenizer.special_tokens_map, max_length, end_text)
        # A copy, since the original remembers the truncation and padding of its last call.
        self._backend = Tokenizer.from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        probe = self._backend.encode("a")
        self._bos = probe.ids[: sum(itertools.takewhile(bool, probe.special_tokens_mask))]

    def encode(self, examples: Iterable[Example], tally: Tally) -> Iterator[Tokens]:
        """The tokenizer works on one batch while Python finishes the one before it and reads the next."""
        with ThreadPoolExecutor(1) as pool:
            started: list[tuple[_Batch, Future[list[Encoding]]]] = []
            for batch in self._batches(examples, tally):
                encode = self._backend.encode_batch if batch.answers else self._backend.encode_batch_fast  # no offsets
                started.append((batch, pool.submit(encode, batch.texts, add_special_tokens=False)))
                if len(started) > 1:
                    yield from self._finish(*started.pop(0), tally)
            yield from self._finish(*started.pop(), tally)

    def _batches(self, examples: Iterable[Example], tally: Tally) -> Iterator[_Batch]:
        batch, size = _Batch([], [], []), 0
        for example in examples:
            if isinstance(example, Text):
                if example.opens and example.closes and not example.text.strip():
                    tally.skip("empty", example.place)
                    continue
                batch.texts.append(example.text)
            elif not (example.completion.strip() if isinstance(example, Pair) else example.answers):
                tally.skip("no answer to score", example.place)
                continue
            elif isinstance(example, Pair):  # apart, because a prompt is tokenized alone when the model is used
                batch.texts.extend((example.prompt, example.completion))
                size += len(example.prompt)
            else:
                text, spans = render_chat(example, self.tokenizer)
                batch.texts.append(text)
                batch.answers.append(spans)
            batch.examples.append(example)
            size += len(batch.texts[-1])
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = _Batch([], [], []), 0
        yield batch

    def _finish(self, batch: _Batch, encodings: Future[list[Encoding]], tally: Tally) -> Iterator[Tokens]:
        encoded, answers = iter(encodings.result()), iter(batch.answers)
        for example in batch.examples:
            encoding = next(encoded)
            if isinstance(example, Text):
                yield self._text(example, encoding.ids, tally)
                continue
            if isinstance(example, Chat):
                ids = _mark_context(encoding, next(answers))
            else:
                ids = [token | UNSCORED for token in self._bos + encoding.ids] + next(encoded).ids
            if ids[-1:] != [self._eos]:
                ids.append(self._eos)
            if self.max_length and len(ids) > self.max_length:
                tally.skip(f"chat or pair longer than {self.max_length} tokens; raise --max-length", example.place)
                continue
            scored = [token for token in ids[1:] if token < UNSCORED]
            tally.documents += 1
            tally.tokens += len(ids)
            tally.scored_tokens += len(scored)
            if not self.end_text:
                tally.scored_bytes += len(self._backend.decode(scored).encode())
            yield Tokens(ids, True, True)

    def _text(self, example: Text, ids: list[int], tally: Tally) -> Tokens:
        if example.opens and self._bos:
            ids = self._bos + ids
        if not self.end_text:  # nothing predicts a document's first token, so its bytes do not count
            first = self._backend.decode(ids[:1]) if example.opens else ""
            tally.scored_bytes += len(example.text.encode()) - len(first.encode())
        elif example.closes and ids[-1:] != [self._eos]:
            ids.append(self._eos)
        tally.documents += example.opens
        tally.tokens += len(ids)
        tally.scored_tokens += max(len(ids) - example.opens, 0)
        return Tokens(ids, example.opens, False)


def _mark_context(encoding: Encoding, answers: list[tuple[int, int]]) -> list[int]:
    """The ids, with UNSCORED set on the tokens that touch no answer."""
    ids, spans = [], iter(answers)
    start, end = next(spans)
    for token, (first, last) in zip(encoding.ids, encoding.offsets, strict=True):
        if first >= end:
            start, end = next(spans, (start, end))
        ids.append(token if last > start and first < end else token | UNSCORED)
    return ids
