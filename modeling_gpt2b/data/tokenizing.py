"""Tokenizing what a plain call of the tokenizer gets wrong: the rest of a text, and token names that are only text."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from .options import DataError

# Stands between the letters of a token's name, so that the tokenizer does not find the name. It is made of
# noncharacters, which Unicode sets aside for a program's internal use.
ESCAPE = "\ufdd0\ufdef"
_BOUNDARIES = [re.compile(r"(?<=[^\W_])(?= [^\W_])|(?<=\S\n)(?=\S)"), re.compile(r"(?<=[^\W_])(?=[^\w\s'])")]
_TOKEN_NAME = re.compile(r"<[|｜]\w+[|｜]>|</?s>")
_WITHOUT_PREFIX_SPACE: dict[str, dict[str, Any]] = {  # edits to the steps of tokenizer.json that can add one
    "Prepend": {"type": "Sequence", "normalizers": []},
    "Metaspace": {"prepend_scheme": "never"},
    "ByteLevel": {"add_prefix_space": False},
}

Span = tuple[int, int]


def word_boundary(text: str, near: int, reach: int) -> int:
    """A place within `reach` of `near` that no token spans, so that the two sides can be tokenized apart."""
    found = (pattern.search(text, near, near + reach) for pattern in _BOUNDARIES)
    cut = next((match.start() for match in found if match), near)
    names = _TOKEN_NAME.finditer(text, max(cut - 64, 0), cut + 64)
    return next((name.end() for name in names if name.start() < cut < name.end()), cut)


def cut_text(text: str, size: int) -> Iterator[str]:
    """Parts of about `size` characters. The tokenizer takes over 100 bytes for each character that it is given."""
    start = 0
    while len(text) - start > 2 * size:
        end = word_boundary(text, start + size, size // 2)
        yield text[start:end]
        start = end
    yield text[start:]


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text: BOS, or nothing."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: sum(itertools.takewhile(bool, probe["special_tokens_mask"]))]


class Backends:
    """Private copies of a tokenizer's Rust back end, each made when it is first needed."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise DataError(f"{type(tokenizer).__name__} has no tokenizer.json. Use a tokenizer that has one.")
        self.definition: str = tokenizer.backend_tokenizer.to_str()
        self._copies: dict[tuple[bool, frozenset[str]], Tokenizer] = {}

    def get(self, continues: bool = False, escaped: frozenset[str] = frozenset()) -> Tokenizer:
        """`continues` adds no space before the text, as SentencePiece would. `escaped` names may hold ESCAPE."""
        if (continues, escaped) not in self._copies:
            self._copies[continues, escaped] = self._copy(continues, escaped)
        return self._copies[continues, escaped]

    def encode_escaped(self, text: str, names: frozenset[str], continues: bool = False) -> tuple[list[int], list[Span]]:
        """The ids and their ranges of characters. An escaped name is spelled in ordinary tokens."""
        backend = self.get(continues, names if ESCAPE in text else frozenset())
        encoding = backend.encode(text, add_special_tokens=False)
        reserved = {backend.token_to_id(name): name for name in names}
        ids, offsets = [], []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelled = [token]
            if token in reserved and text[start:end].replace(ESCAPE, "") == reserved[token] != text[start:end]:
                # A Unigram vocabulary also holds the name as a piece, and so finds it after all.
                letters = self.get(continues=True).encode_batch_fast(list(reserved[token]), add_special_tokens=False)
                spelled = [each for letter in letters for each in letter.ids]
            ids += spelled
            offsets += [(start, end)] * len(spelled)
        return ids, offsets

    def _adds_prefix_space(self) -> bool:
        steps = self.get().normalizer, self.get().pre_tokenizer
        return _remove_prefix_space([json.loads(step.__getstate__()) for step in steps if step is not None])

    def _copy(self, continues: bool, escaped: frozenset[str]) -> Tokenizer:
        if continues and not self._adds_prefix_space():
            return self.get(False, escaped)
        if not (continues or escaped):
            backend = Tokenizer.from_str(self.definition)
        else:
            definition = json.loads(self.definition)
            if continues:
                _remove_prefix_space([definition["normalizer"], definition["pre_tokenizer"]])
            if escaped:
                _remove_escapes_after_matching(definition, escaped)
            backend = Tokenizer.from_str(json.dumps(definition))
        backend.no_truncation()  # the original remembers the truncation and padding of its last call
        backend.no_padding()
        backend.post_processor = None  # it would trim spaces from the offsets
        return backend


def _remove_prefix_space(steps: list[dict[str, Any] | None]) -> bool:
    """Edits the steps of a tokenizer's definition, and says whether any of them added a space."""
    changed = False
    for step in filter(None, steps):
        edits = _WITHOUT_PREFIX_SPACE.get(step["type"], {})
        changed |= any(step.get(name, value) != value for name, value in edits.items())
        step.update(edits)
        changed |= _remove_prefix_space(step.get("normalizers") or step.get("pretokenizers") or [])
    return changed


def _remove_escapes_after_matching(definition: dict[str, Any], names: Collection[str]) -> None:
    """Added tokens are found in the raw text, where ESCAPE hides them. The normalizer then takes ESCAPE out."""
    for token in definition["added_tokens"]:
        token["normalized"] &= token["content"] not in names
    steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, definition["normalizer"]]
    definition["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
