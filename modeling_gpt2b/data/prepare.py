"""From sources to the datasets that a trainer takes."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from .corpus import Corpus
from .encoding import Encoder
from .options import DataError
from .packing import PackedDataset, cut_windows, split_corpus
from .preview import preview
from .sources import Source


@dataclass
class PreparedData:
    train: PackedDataset
    held_out: PackedDataset | None  # None when none was wanted, or there is too little data to spare any
    summary: str


def prepare_data(
    sources: Sequence[Source],
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    *,
    weights: Sequence[float] | None = None,
    held_out: Source | float = 0.05,
    cache_dir: str | os.PathLike[str] | None = None,
) -> PreparedData:
    """Tokenizes and packs the sources. `held_out` is a source of its own, or the share to take from each."""
    if max_length < 2:
        raise DataError(f"max_length is {max_length}, but a window needs at least 2 tokens.")
    if weights and (len(weights) != len(sources) or not all(0 < weight < math.inf for weight in weights)):
        raise DataError(f"Give one positive weight for each of the {len(sources)} sources, not {list(weights)}.")
    share = 0.0 if isinstance(held_out, Source) else held_out
    if not 0 <= share <= 0.5:
        raise DataError(f"The held-out share must be between 0 and 0.5, not {share}.")

    encoder = Encoder(tokenizer, max_length)
    train_parts, held_out_parts, lines = [], [], []
    for source in sources:
        corpus = Corpus.build(source, encoder, cache_dir)
        kept, spared = split_corpus(corpus, share, max_length)
        train_parts.append((corpus, cut_windows(corpus, kept, max_length)))
        held_out_parts.append((corpus, cut_windows(corpus, spared, max_length)))
        lines.append(f"Read {source}: {corpus.tally}\n{preview(corpus, tokenizer)}")
    if isinstance(held_out, Source):
        corpus = Corpus.build(held_out, encoder, cache_dir)
        held_out_parts = [(corpus, cut_windows(corpus, [(0, len(corpus.tokens))], max_length))]
        lines.append(f"Read {held_out}: {corpus.tally}")

    train, test = PackedDataset(train_parts, max_length, weights), PackedDataset(held_out_parts, max_length)
    lines.append(f"Packed into {len(train):,} windows of up to {max_length:,} tokens; {test.tokens:,} tokens held out")
    return PreparedData(train, test if len(test) else None, "\n".join(lines))
