"""The order of the data. It depends on the seed and the global batch, and not on the number of processes."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

FINGERPRINT_ROWS = 20_000


@dataclass
class BatchShare:
    """One process's part of each step: `size` rows from every `processes` × `size`, `accumulation` times."""

    size: int
    accumulation: int
    process: int
    processes: int

    @property
    def per_step(self) -> int:
        return self.size * self.accumulation * self.processes

    def owns(self, batch_number: int) -> bool:
        return batch_number % self.processes == self.process


class EpochBatches(torch.utils.data.Sampler):
    """Batches of indices. An epoch's last step is filled up from its first rows, so that every step is alike."""

    def __init__(self, dataset: Any, share: BatchShare, seed: int | None, steps_done: Callable[[], int]) -> None:
        self.dataset, self.share, self.seed, self.steps_done = dataset, share, seed, steps_done
        self.steps = math.ceil(len(dataset) / share.per_step)

    def __len__(self) -> int:
        return self.steps * self.share.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self.steps_done() // self.steps
        if self.seed is None:
            order = np.arange(len(self.dataset))
        elif hasattr(self.dataset, "epoch_order"):
            order = self.dataset.epoch_order(epoch, self.seed)
        else:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.dataset))
        batches = np.resize(order, (len(self), self.share.processes, self.share.size))
        return (batch.tolist() for batch in batches[:, self.share.process])


class EndlessRows(torch.utils.data.IterableDataset):
    """One process's rows of an iterable dataset, pass after pass. A row's place is then a plain count."""

    def __init__(self, dataset: Any, share: BatchShare) -> None:
        self.dataset, self.share = dataset, share

    def __iter__(self) -> Iterator[Any]:
        count = 0
        for epoch in itertools.count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            count_before = count
            for row in self.dataset:
                if self.share.owns(count // self.share.size):
                    yield row
                count += 1
            if count == count_before:
                raise ValueError(f"The training dataset gave no rows in pass {epoch + 1}. It must be repeatable.")


def training_loader(trainer: Any) -> torch.utils.data.DataLoader:
    """This process's batches. accelerate's own sharding would give every process of a pipeline other rows."""
    args, dataset, collate = trainer.args, trainer.train_dataset, trainer.data_collator
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise ValueError("GPT2BTrainer samples at random or sequentially. Pack the data to avoid padding.")
    share = BatchShare(
        args.per_device_train_batch_size,
        args.gradient_accumulation_steps,
        trainer.parallel.data_rank,
        args.data_parallel_size,
    )
    options = {
        "collate_fn": trainer._get_collator_with_removed_columns(collate, description="Training"),
        "pin_memory": args.dataloader_pin_memory,
        "generator": torch.Generator().manual_seed(args.seed),  # or starting an epoch would draw from the global one
    }
    if isinstance(dataset, torch.utils.data.IterableDataset):  # workers would each repeat the stream
        return torch.utils.data.DataLoader(EndlessRows(dataset, share), batch_size=share.size, **options)
    seed = args.seed if args.data_seed is None else args.data_seed
    batches = EpochBatches(
        dataset, share, seed if args.train_sampling_strategy == "random" else None, lambda: trainer.state.global_step
    )
    workers = {"num_workers": args.dataloader_num_workers, "prefetch_factor": args.dataloader_prefetch_factor}
    return torch.utils.data.DataLoader(dataset, batch_sampler=batches, **workers, **options)


def fingerprint(dataset: Any) -> str:
    """The dataset's own fingerprint, or a hash of its length and of rows from all over it (a stream's first rows)."""
    if dataset is None or (hasattr(dataset, "__len__") and not len(dataset)):
        raise ValueError("The training dataset is empty or missing. Pass rows as train_dataset.")
    if hasattr(dataset, "fingerprint"):
        return dataset.fingerprint
    if isinstance(dataset, torch.utils.data.IterableDataset):
        length, rows = None, itertools.islice(EndlessRows(dataset, BatchShare(1, 1, 0, 1)), 100)
    else:
        length = len(dataset)
        rows = (dataset[index] for index in range(0, length, 1 + length // FINGERPRINT_ROWS))  # type: ignore[assignment]
    digest = hashlib.sha256(repr(length).encode())
    for row in rows:
        for value in row.values() if hasattr(row, "values") and not torch.is_tensor(row) else [row]:
            digest.update(repr(value.tolist() if hasattr(value, "tolist") else value).encode())
    return digest.hexdigest()
