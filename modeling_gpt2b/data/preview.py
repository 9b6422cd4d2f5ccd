"""One example, shown as it will be trained on."""

import re
import textwrap

import numpy as np
from transformers import PreTrainedTokenizerBase

from .corpus import Corpus
from .encoding import UNSCORED

MAX_TOKENS = 1 << 14  # of a long document, only the start is decoded
MAX_RUNS = 8  # of tokens that are all scored, or all not
END_CHARACTERS = 200  # of a long run, this much of each end is shown
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def preview(corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> str:
    """The first document, with what is scored between ⟦ and ⟧."""
    length = int(corpus.starts[1]) if len(corpus.starts) > 1 else len(corpus.tokens)
    stored = corpus.tokens[: min(length, MAX_TOKENS)]
    ids, is_scored = (stored & (UNSCORED - 1)).tolist(), stored < UNSCORED
    is_scored[:1] = False  # nothing predicts the first token
    ends = [*(np.flatnonzero(np.diff(is_scored)) + 1).tolist(), len(ids)][:MAX_RUNS]
    shown, before = "", ""
    for end in ends:
        # Decoded by itself, a run would lose its leading space under SentencePiece.
        text = str(tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)).rstrip("\ufffd")
        run, before = text[len(before) :], text
        if len(run) > 3 * END_CHARACTERS:
            run = f"{run[:END_CHARACTERS]} … {run[-END_CHARACTERS:]}"
        shown += f"⟦{run}⟧" if end and is_scored[end - 1] else run
    shown = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], shown) + " …" * (ends[-1] < length)
    return "  the first example, with what is scored in ⟦ ⟧:\n" + textwrap.indent(shown, "    ")
