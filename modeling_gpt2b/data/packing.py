"""Windows of packed documents: cutting them, holding some out, mixing sources, and batching."""

import hashlib
import itertools
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..loss import IGNORED
from .corpus import Corpus
from .encoding import UNSCORED
from .tokenizing import Span

MAX_HELD_OUT_TOKENS = 250_000  # enough to know a loss to about 0.01
HELD_OUT_STRETCHES = 32


def split_corpus(corpus: Corpus, share: float, max_length: int) -> tuple[list[Span], list[Span]]:
    """Spans to train on and spans to hold out. The latter are spread evenly, since data is often sorted."""
    total = len(corpus.tokens)
    wanted = min(math.ceil(total * share), MAX_HELD_OUT_TOKENS)
    if not wanted:
        return [(0, total)], []
    stretches = min(max(wanted // max_length, 1), HELD_OUT_STRETCHES)
    size = max(wanted // stretches, 2)
    edges = [_nearest_cut(corpus, total * number // stretches, size) for number in range(stretches)] + [total]
    kept, held_out = [], []
    for start, end in itertools.pairwise(edges):
        cut = _nearest_cut(corpus, max(end - size, 0), size)
        cut = cut if cut > start + 1 else end  # training comes first when there is too little for both
        kept.append((start, cut))
        held_out.append((cut, end))
    return kept, held_out


def _nearest_cut(corpus: Corpus, position: int, reach: int) -> int:
    """The start of the document at `position`, unless that is plain text which starts too far back."""
    document = corpus.document_at(position)
    start = int(corpus.starts[document])
    return start if corpus.whole[document] or position - start <= reach else position


def cut_windows(corpus: Corpus, spans: Sequence[Span], max_length: int) -> np.ndarray:
    """Each window's start and end. Plain text fills windows to the brim; a chat that would be cut starts the next."""
    bounds = array("q")
    for start, stop in spans:
        while stop - start > 1:
            end = following = min(start + max_length, stop)
            if end < stop:
                document = corpus.document_at(end)
                if corpus.whole[document] or corpus.starts[document] == end:
                    end = following = int(corpus.starts[document])
                else:  # a window's first token is never a target, so the next one repeats this one's last
                    following = end - 1
            if end - start > 1:
                bounds.extend((start, end))
            start = following
    return np.array(bounds, np.int64).reshape(-1, 2)


class PackedDataset(torch.utils.data.Dataset):
    """Windows over one or more corpora. Documents are told apart by restarts in `position_ids`."""

    def __init__(
        self, parts: Sequence[tuple[Corpus, np.ndarray]], max_length: int, weights: Sequence[float] | None = None
    ) -> None:
        self.parts, self.max_length, self.weights = parts, max_length, weights
        self._offsets = np.cumsum([0] + [len(windows) for _, windows in parts])
        self.tokens = sum(int(np.diff(windows).sum()) for _, windows in parts)
        digest = hashlib.sha256(repr(weights).encode())
        for corpus, windows in parts:
            digest.update(corpus.fingerprint.encode() + windows.tobytes())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        part = int(self._offsets.searchsorted(index, "right")) - 1
        corpus, windows = self.parts[part]
        return read_window(corpus, *windows[index - self._offsets[part]])

    def thinned(self, windows: int) -> "PackedDataset":
        """At most about this many windows, from all over each source."""
        step = math.ceil(len(self) / windows)
        return PackedDataset([(corpus, bounds[::step]) for corpus, bounds in self.parts], self.max_length)

    def epoch_order(self, epoch: int, seed: int) -> np.ndarray:
        """With weights, each source fills its share of the epoch, and resumes where the last epoch left it."""
        chosen = [np.arange(len(self))]
        if self.weights:
            chosen = []
            for part, weight in enumerate(self.weights):
                size, share = len(self.parts[part][1]), len(self) * weight / sum(self.weights)
                first, last = round(epoch * share), round((epoch + 1) * share)
                turns = range(first // size, last // size + 1)
                passes = np.concatenate([np.random.default_rng([seed, part, turn]).permutation(size) for turn in turns])
                chosen.append(self._offsets[part] + passes[first % size :][: last - first])
        return np.random.default_rng([seed, epoch]).permutation(np.concatenate(chosen))


def read_window(corpus: Corpus, start: int, end: int) -> dict[str, torch.Tensor]:
    stored = corpus.tokens[start:end].astype(np.int64)
    restarts = np.zeros(end - start, np.int64)
    inside = corpus.starts[corpus.document_at(start) + 1 : corpus.document_at(end - 1) + 1] - start
    restarts[inside] = inside
    positions = np.arange(end - start) - np.maximum.accumulate(restarts)
    return {
        "input_ids": torch.from_numpy(stored & (UNSCORED - 1)),
        "position_ids": torch.from_numpy(positions),
        "labels": torch.from_numpy(np.where((stored < UNSCORED) & (positions > 0), stored, IGNORED)),
    }


@dataclass
class WindowCollator:
    """Pads to the longest window, or to `length`. The padding is one more document, with nothing to score.

    Only a mixture of experts needs `mask_padding`, to keep the padding out of its balance loss.
    """

    length: int | None = None
    mask_padding: bool = False

    def __call__(self, windows: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        shape = len(windows), self.length or max(len(window["input_ids"]) for window in windows)
        batch = {
            "input_ids": torch.zeros(shape, dtype=torch.long),
            "position_ids": torch.empty(shape, dtype=torch.long),
            "labels": torch.full(shape, IGNORED),
        }
        for row, window in enumerate(windows):
            used = len(window["input_ids"])
            batch["position_ids"][row, used:] = torch.arange(shape[1] - used)
            for name, values in batch.items():
                values[row, :used] = window[name]
        if self.mask_padding:
            lengths = torch.tensor([len(window["input_ids"]) for window in windows])
            batch["attention_mask"] = (torch.arange(shape[1]) < lengths[:, None]).long()
        return batch
