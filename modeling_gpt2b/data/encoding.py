"""From examples to token ids, with the tokens to score marked."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from tokenizers import Encoding
from transformers import PreTrainedTokenizerBase

from .chat import ChatRenderer, Document
from .completeness import ToolsUnsupported
from .examples import Chat, Example, Pair, Place, Text
from .messages import KNOWN_FIELDS, UnusableRow, read_text
from .options import DataError, Tally
from .template import ChatTemplate, TemplateRefusal
from .tokenizing import ESCAPE, Backends, Span, cut_text, leading_ids

UNSCORED = 1 << 31  # set on the id of a token that is context only
BATCH_CHARACTERS = 1 << 20
PART_CHARACTERS = 1 << 16  # a longer row is tokenized in parts


class Tokens(NamedTuple):
    ids: list[int]
    opens: bool  # whether a document starts here
    whole: bool  # whether it must stay in one window
    row_goes_on: bool = False  # a long row was cut here


class _RenderedChat(NamedTuple):
    place: Place
    documents: list[Document]


class _Batch:
    """Examples, and their texts in three lists, since each is tokenized in its own way."""

    def __init__(self) -> None:
        self.examples: list[Text | Pair | _RenderedChat] = []
        self.openings: list[str] = []
        self.continuations: list[str] = []
        self.chats: list[str] = []
        self.characters = 0


class Encoder:
    """`max_length` is the longest pair or chat to keep; `end_text` adds EOS to plain text, as answers always get."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int | None, end_text: bool = True) -> None:
        if tokenizer.eos_token_id is None:
            raise DataError("The tokenizer has no end token to close documents with. Set its eos_token.")
        self.tokenizer, self.max_length, self.end_text = tokenizer, max_length, end_text
        self._eos: int = tokenizer.eos_token_id
        self._eos_name: str = tokenizer.eos_token
        self._bos = leading_ids(tokenizer)
        self._bos_name = "".join(tokenizer.convert_ids_to_tokens(self._bos))
        self._backends = Backends(tokenizer)
        self._too_long = f"chat or pair longer than {max_length} tokens; raise --max-length"
        template, names = tokenizer.chat_template, tokenizer.special_tokens_map
        self.settings = (self._backends.definition, template, names, self._bos, max_length, end_text)

    def encode(self, examples: Iterable[Example], tally: Tally) -> Iterator[Tokens]:
        """The tokenizer works on one batch while Python finishes the one before it and reads the next."""
        with ThreadPoolExecutor(1) as pool:
            started: list[tuple[_Batch, list[Future[list[Encoding]]]]] = []
            for batch in self._batches(examples, tally):
                backend = self._backends.get()
                jobs = (
                    (backend.encode_batch_fast, batch.openings),  # without offsets
                    (self._backends.get(continues=bool(batch.continuations)).encode_batch_fast, batch.continuations),
                    (backend.encode_batch, batch.chats),
                )
                started.append((batch, [pool.submit(job, texts, add_special_tokens=False) for job, texts in jobs]))
                if len(started) > 1:
                    yield from self._finish(*started.pop(0), tally)
            yield from self._finish(*started.pop(), tally)

    def _batches(self, examples: Iterable[Example], tally: Tally) -> Iterator[_Batch]:
        batch = _Batch()
        for example in _in_parts(examples):
            try:
                if isinstance(example, Text):
                    self._add_text(example, batch)
                elif isinstance(example, Pair):
                    self._add_pair(example, batch)
                else:
                    self._add_chat(example, batch, tally)
            except (UnusableRow, TemplateRefusal) as reason:
                tally.skip(str(reason), example.place)
            if batch.characters >= BATCH_CHARACTERS:
                yield batch
                batch = _Batch()
        yield batch

    def _add_text(self, text: Text, batch: _Batch) -> None:
        if text.opens and text.closes and not text.text.strip():
            raise UnusableRow("empty")
        (batch.openings if text.opens else batch.continuations).append(text.text)
        batch.examples.append(text)
        batch.characters += len(text.text)

    def _add_pair(self, pair: Pair, batch: _Batch) -> None:
        """The two are tokenized apart, because a prompt is tokenized alone when the model is used."""
        if not pair.completion.strip():
            raise UnusableRow("no answer to score")
        size = len(pair.prompt) + len(pair.completion)
        if size > PART_CHARACTERS:
            self._check_length(pair.prompt + pair.completion)
        batch.openings.append(pair.prompt)
        (batch.continuations if pair.prompt else batch.openings).append(pair.completion)
        batch.examples.append(pair)
        batch.characters += size

    def _add_chat(self, chat: Chat, batch: _Batch, tally: Tally) -> None:
        if not chat.answers:
            raise UnusableRow("no answer to score")
        if chat.needs_template and not self.tokenizer.chat_template:
            raise DataError(
                f"{chat.place} is a chat, but the tokenizer has no chat template. Pass --chat-template with a Jinja "
                "file or with 'plain', or write the data as prompt and completion pairs."
            )
        try:
            documents = self._renderer.render(chat)
        except ToolsUnsupported as error:
            raise DataError(f"{chat.place}: {error}") from None
        except RecursionError:
            raise DataError(f"{chat.place}: this row nests too deeply. Remove it.") from None
        for document in documents:
            read_text(document.text, str(chat.place))
            if len(document.text) > PART_CHARACTERS:
                self._check_length(document.text)
        if chat.answers[-1] + 1 < len(chat.messages):
            tally.skip("what follows a chat's last answer (the chat itself is kept)", chat.place)
        for message in chat.messages:
            for name in sorted(message.keys() - KNOWN_FIELDS):  # a participant's name, say, which few templates write
                if str(message[name]) not in documents[-1].text:
                    tally.leave_unused(f"messages.{name}")
        batch.chats += [document.text for document in documents if ESCAPE not in document.text]
        batch.examples.append(_RenderedChat(chat.place, documents))
        batch.characters += sum(len(document.text) for document in documents)

    def _check_length(self, text: str) -> None:
        """Turns a huge row away after its first parts, before it is tokenized whole."""
        count = 0
        for part in cut_text(text.replace(ESCAPE, ""), PART_CHARACTERS) if self.max_length else ():
            count += len(self._backends.get().encode_batch_fast([part], add_special_tokens=False)[0]) - 1
            if self.max_length and count > self.max_length:
                raise UnusableRow(self._too_long)

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(ChatTemplate(self.tokenizer, self._backends), self._check_length)

    @cached_property
    def _answers_change_the_prompt(self) -> bool:
        """GPT-2's tokenizer makes one token of two line breaks at the end of a text, and two before a word."""
        prompt = self._renderer.probe_prompt
        alone, continued = (self._renderer.template.tokenize(text)[0] for text in (prompt, prompt + "A"))
        return prompt[-1].isspace() and continued[: len(alone)] != alone

    def _finish(self, batch: _Batch, encodings: list[Future[list[Encoding]]], tally: Tally) -> Iterator[Tokens]:
        openings, continuations, chats = (iter(future.result()) for future in encodings)
        for example in batch.examples:
            if isinstance(example, Text):
                ids = self._text(example, next(openings if example.opens else continuations).ids, tally)
                yield Tokens(ids, example.opens, False, example.row_goes_on)
                continue
            if isinstance(example, Pair):
                prompt = self._with_bos(example.prompt or example.completion, next(openings).ids)
                completion = next(continuations if example.prompt else openings).ids
                documents = [_unscored(prompt) + self._with_eos(example.completion, completion)]
            else:
                documents = [ids for document in example.documents for ids in self._chat(document, chats)]
            if self.max_length and max(map(len, documents)) > self.max_length:
                tally.skip(self._too_long, example.place)
                continue
            for ids in documents:
                scored = [token for token in ids[1:] if token < UNSCORED]
                tally.documents += 1
                tally.tokens += len(ids)
                tally.scored_tokens += len(scored)
                if not self.end_text:
                    tally.scored_bytes += len(self._backends.get().decode(scored).encode())
                yield Tokens(ids, True, True)

    def _text(self, example: Text, ids: list[int], tally: Tally) -> list[int]:
        if example.opens:
            ids = self._with_bos(example.text, ids)
        if not self.end_text:  # nothing predicts a document's first token, so its bytes do not count
            first = self._backends.get().decode(ids[:1]) if example.opens else ""
            tally.scored_bytes += len(example.text.encode()) - len(first.encode())
        elif example.closes:
            ids = self._with_eos(example.text, ids)
        tally.documents += example.opens
        tally.tokens += len(ids)
        tally.scored_tokens += max(len(ids) - example.opens, 0)
        return ids

    def _with_bos(self, text: str, ids: list[int]) -> list[int]:
        """Text that a chat template has rendered brings its own BOS."""
        return self._bos + ids if self._bos and not text.lstrip().startswith(self._bos_name) else ids

    def _with_eos(self, text: str, ids: list[int]) -> list[int]:
        """Such text brings its own end token too, often with a line break after it."""
        if ids[-1:] != [self._eos] and not (text.rstrip().endswith(self._eos_name) and self._eos in ids):
            ids.append(self._eos)
        return ids

    def _chat(self, document: Document, encodings: Iterator[Encoding]) -> Iterator[list[int]]:
        """The document's tokens. An answer whose first token would take in the end of its prompt is set apart."""
        template = self._renderer.template
        offsets: list[Span]
        if ESCAPE in document.text:
            ids, offsets = template.tokenize(document.text)
        else:
            encoding = next(encodings)
            ids, offsets = encoding.ids, encoding.offsets
        marked, position = _unscored(template.leading_ids), 0
        for start, end in document.answers:
            first, stop = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
            if first < stop and offsets[first][0] >= start and not self._answers_change_the_prompt:
                marked += _unscored(ids[position:first]) + ids[first:stop]
                position = stop
            else:
                prompt = template.leading_ids + template.tokenize(document.text[:start])[0]
                answer = template.tokenize(document.text[start:end], continues=True)[0]
                yield _unscored(prompt) + self._with_eos("", answer)
        if position:
            yield self._with_eos("", marked)


def _unscored(ids: list[int]) -> list[int]:
    return [token | UNSCORED for token in ids]


def _in_parts(examples: Iterable[Example]) -> Iterator[Example]:
    for example in examples:
        # The parts of a text file are short already.
        if isinstance(example, Text) and len(example.text) > 4 * PART_CHARACTERS and not example.text.isspace():
            parts = cut_text(example.text, PART_CHARACTERS)
            held, opens = next(parts), example.opens
            for part in parts:
                yield Text(example.place, held, opens, closes=False, row_goes_on=True)
                held, opens = part, False
            example = Text(example.place, held, opens, example.closes)
        yield example
