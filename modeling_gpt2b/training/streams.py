"""Training on an iterable dataset, which cannot be compared beforehand and is hashed as it is read."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from .arguments import GPT2BTrainingArguments
from .batches import BatchShare, seed_step
from .fingerprints import COLLATED_ROWS, add_collated, add_value


def endless_rows(dataset: Any) -> Iterator[Any]:
    """Pass after pass, so that a row's place is a plain count."""
    for epoch in itertools.count():
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        is_empty = True
        for row in dataset:
            is_empty = False
            yield row
        if is_empty:
            raise ValueError(f"The training dataset gave no rows in pass {epoch + 1}. It must be repeatable.")


class Stream(torch.utils.data.IterableDataset):
    """One process's batches. Every process reads all of a step's rows, so the hash is the same on any layout."""

    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], args: GPT2BTrainingArguments, process: int
    ) -> None:
        self.collate, self.args, self.share = collate, args, BatchShare.of(args, process)
        self.steps_read = 0
        self._rows, self._digest = endless_rows(dataset), xxhash.xxh3_128()
        self._hashes: dict[int, str] = {}

    def hashes_up_to(self, step: int) -> dict[str, str]:
        """After `step`, and after steps 1, 2, 4 and so on, by which a replay notices an early change early."""
        return {str(each): value for each, value in self._hashes.items() if each <= step}

    def replay(self, steps: int, expected: Mapping[str, str]) -> int | None:
        """Read past the steps that were trained. Returns the first one known to differ from `expected`, if any."""
        while self.steps_read < steps:
            seed_step(self.args.seed, self.steps_read, -1)  # as in training, for a stream that draws random numbers
            self._read_step()
            if expected.get(str(self.steps_read)) not in (None, self._hashes[self.steps_read]):
                return self.steps_read
        return None

    def _read_step(self) -> list[Any]:
        first, own = [], []
        for number, row in enumerate(itertools.islice(self._rows, self.share.per_step)):
            add_value(self._digest, row)
            if not self.steps_read and number < COLLATED_ROWS:
                first.append(row)
            if self.share.owns(number // self.share.size):
                own.append(row)
        if first:
            add_collated(self._digest, first, self.collate)
        self.steps_read += 1
        self._hashes[self.steps_read] = self._digest.hexdigest()
        # The step before stays, since an interruption can come after this one's rows were read.
        if (older := self.steps_read - 2).bit_count() > 1:
            self._hashes.pop(older, None)
        return own

    def __iter__(self) -> Iterator[Any]:
        # `Trainer` skips as many batches as were trained. Their rows have been read already.
        yield from itertools.repeat(None, self.steps_read * self.share.accumulation)
        while True:
            rows = self._read_step()
            for start in range(0, len(rows), self.share.size):
                yield self.collate(rows[start : start + self.share.size])

    def loader(self) -> torch.utils.data.DataLoader:
        """Without workers, which would each repeat the stream."""
        return torch.utils.data.DataLoader(
            self,
            batch_size=None,
            collate_fn=lambda batch: batch,
            pin_memory=self.args.dataloader_pin_memory,
            generator=torch.Generator().manual_seed(self.args.seed),  # or starting would draw from the global one
        )
