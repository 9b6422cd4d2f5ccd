"""The order of the data. It depends on the seed and the global batch, and not on the number of processes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import set_seed

from .arguments import GPT2BTrainingArguments
from .interruptions import shield_worker


@dataclass
class BatchShare:
    """One process's part of each step: `size` rows from every `processes` × `size`, `accumulation` times."""

    size: int
    accumulation: int
    process: int
    processes: int

    @classmethod
    def of(cls, args: GPT2BTrainingArguments, process: int) -> "BatchShare":
        return cls(args.per_device_train_batch_size, args.gradient_accumulation_steps, process, args.data_parallel_size)

    @property
    def per_step(self) -> int:
        return self.size * self.accumulation * self.processes

    def owns(self, batch_number: int) -> bool:
        return batch_number % self.processes == self.process


class EpochBatches(torch.utils.data.Sampler):
    """Batches of indices. An epoch's last step is filled up from its first rows, so that every step is alike."""

    def __init__(self, dataset: Any, args: GPT2BTrainingArguments, process: int, steps_done: Callable[[], int]) -> None:
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError("GPT2BTrainer samples at random or sequentially. Pack the data to avoid padding.")
        self.dataset, self.share, self.steps_done = dataset, BatchShare.of(args, process), steps_done
        self.shuffles = args.train_sampling_strategy == "random"
        self.seed = args.seed if args.data_seed is None else args.data_seed
        self.steps = steps_in_epoch(len(dataset), args.global_batch_size, args)

    def __len__(self) -> int:
        return self.steps * self.share.accumulation

    def order(self, epoch: int) -> np.ndarray:
        if not self.shuffles:
            return np.arange(len(self.dataset))
        if hasattr(self.dataset, "epoch_order"):
            return self.dataset.epoch_order(epoch, self.seed)
        return np.random.default_rng([self.seed, epoch]).permutation(len(self.dataset))

    def __iter__(self) -> Iterator[list[int]]:
        order = self.order(self.steps_done() // self.steps)
        batches = np.resize(order, (len(self), self.share.processes, self.share.size))
        return (batch.tolist() for batch in batches[:, self.share.process])


def steps_in_epoch(rows: int, batch_size: int, args: GPT2BTrainingArguments) -> int:
    if args.dataloader_drop_last and rows < batch_size:
        raise ValueError(
            f"dataloader_drop_last leaves nothing of {rows} rows, since a step takes {batch_size}. "
            "Drop it, or lower the batch."
        )
    return rows // batch_size if args.dataloader_drop_last else math.ceil(rows / batch_size)


def epoch_loader(
    batches: EpochBatches, collate: Callable[[list[Any]], Any], args: GPT2BTrainingArguments
) -> torch.utils.data.DataLoader:
    """This process's batches. accelerate's own sharding would give every process of a pipeline other rows."""
    return torch.utils.data.DataLoader(
        batches.dataset,
        batch_sampler=batches,
        collate_fn=collate,
        pin_memory=args.dataloader_pin_memory,
        generator=torch.Generator().manual_seed(args.seed),  # or starting an epoch would draw from the global one
        num_workers=args.dataloader_num_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        persistent_workers=args.dataloader_persistent_workers,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        worker_init_fn=shield_worker,
    )


def seed_step(seed: int, step: int, batch_number: int) -> None:
    """Seeds the global generators for one batch of a step. Number -1 is for reading the step's rows."""
    set_seed(hash((seed, step, batch_number)) % 2**32)
