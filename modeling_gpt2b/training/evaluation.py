"""Perplexity: of any text with a sliding window, and of a trainer's held-out data."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from accelerate.data_loader import IterableDatasetShard
from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils.logging import tqdm

from ..data import Source
from ..data.corpus import Corpus
from ..data.encoding import Encoder
from ..data.packing import WindowCollator, read_window
from ..data.tokenizer import check_vocabulary
from ..loss import IGNORED, language_model_targets, summed_loss

if TYPE_CHECKING:
    from .trainer import GPT2BTrainer

BATCH_TOKENS = 1024
DEFAULT_CONTEXT = 2048  # a model's own limit can be far more than fits in memory


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


class Window(NamedTuple):
    start: int
    first_scored: int
    end: int


def evaluate(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    source: Source,
    context: int | None = None,
    stride: int | None = None,
) -> dict[str, Any]:
    """Score each token once, each document by itself. Windows of `context` tokens move on by `stride` (half of it).

    Plain text gets no end token, and its first token is context only. Of pairs and chats, the answers are scored.
    """
    context = min(model.config.max_position_embeddings, DEFAULT_CONTEXT) if context is None else context
    stride = max(context // 2, 1) if stride is None else stride
    check_length(model.config, context, "--context")
    if not 1 <= stride <= context:
        raise ValueError(f"--stride must be between 1 and the context, {context}, not {stride}.")
    check_vocabulary(tokenizer, model.config.vocab_size)
    was_training, nats = model.training, 0.0
    with tempfile.TemporaryDirectory() as cache_dir, torch.no_grad():
        corpus = Corpus.build(source, Encoder(tokenizer, None, end_text=False), cache_dir)
        tally = corpus.tally
        with tqdm(total=tally.scored_tokens, desc="Scoring", unit=" tokens", leave=False, delay=1) as progress:
            model.eval()
            try:
                for windows in _batches(_sliding_windows(corpus, context, min(stride, context - 1))):
                    summed, count = _score(model, corpus, windows)
                    nats += summed
                    progress.update(count)
            finally:
                model.train(was_training)
    if not math.isfinite(nats):
        raise FloatingPointError("The model's loss is NaN or infinite. `gpt2b diagnose` finds the layer at fault.")
    left_out = {"skipped": dict(tally.skipped), "unused_columns": tally.unused_columns}
    return {
        "perplexity": perplexity(nats / tally.scored_tokens),
        "loss": nats / tally.scored_tokens,
        "bits_per_byte": nats / math.log(2) / max(tally.scored_bytes, 1),
        "tokens": tally.scored_tokens,
        "bytes": tally.scored_bytes,
        "documents": tally.documents,
        "context": context,
        "stride": stride,
    } | {name: value for name, value in left_out.items() if value}


def check_length(config: Any, length: int, flag: str) -> None:
    is_limited = config.position_scheme.is_limited if hasattr(config, "position_scheme") else True
    if length < 2:
        raise ValueError(f"{flag} must be at least 2, not {length}.")
    if is_limited and length > config.max_position_embeddings:
        raise ValueError(f"{flag} is {length}, but the model has {config.max_position_embeddings} positions. Lower it.")


def _sliding_windows(corpus: Corpus, context: int, stride: int) -> Iterator[Window]:
    for start, stop in itertools.pairwise(itertools.chain(map(int, corpus.starts), [len(corpus.tokens)])):
        scored = start + 1
        while scored < stop:
            end = min(start + context, stop)
            yield Window(start, scored, end)
            start, scored = start + stride, end


def _batches(windows: Iterator[Window]) -> Iterator[list[Window]]:
    """Windows of like length together, so that little is padding."""
    while pending := sorted(itertools.islice(windows, 4096), key=lambda window: window.end - window.start):
        while pending:
            rows = max(BATCH_TOKENS // (pending[-1].end - pending[-1].start), 1)
            yield pending[-rows:]
            del pending[-rows:]


def _score(model: Any, corpus: Corpus, windows: list[Window]) -> tuple[float, int]:
    """The summed loss, and the number of targets."""
    batch = WindowCollator()([read_window(corpus, window.start, window.end) for window in windows])
    targets = batch["labels"][:, 1:]
    for row, window in enumerate(windows):
        targets[row, : window.first_scored - window.start - 1] = IGNORED
    scored_columns = (targets != IGNORED).any(dim=0).nonzero()
    if not len(scored_columns):
        return 0.0, 0
    targets = targets[:, int(scored_columns[0]) :].to(model.device)
    # Padding is on the right, where no real token looks.
    inputs = batch["input_ids"][:, :-1].to(model.device)
    logits = model(input_ids=inputs, logits_to_keep=targets.shape[1], use_cache=False).logits
    return summed_loss(logits, targets).item(), int((targets != IGNORED).sum())


@torch.no_grad()
def held_out_loss(trainer: "GPT2BTrainer", dataloader: Any, prefix: str) -> EvalLoopOutput:
    """The loss per token. `Trainer` takes the mean of its batches' means, which overweights the short ones."""
    args, parallel = trainer.args, trainer.parallel
    model = parallel.root or trainer.model
    model.eval()
    trainer.callback_handler.eval_dataloader = dataloader
    nats, count, rows = torch.zeros((), device=args.device), torch.zeros((), device=args.device), 0
    for group in _groups(_groups(_rows(dataloader.dataset), args.eval_batch_size), args.data_parallel_size):
        rows += sum(map(len, group))
        # A process with no batch left repeats one and discards it, since FSDP needs them all to take part.
        batch = trainer._prepare_inputs(dataloader.collate_fn(group[parallel.data_rank % len(group)]))
        given = (batch.get(name) for name in ("labels", "shift_labels", "attention_mask", "position_ids"))
        if "labels" not in batch and "shift_labels" not in batch:
            raise ValueError("The evaluation data has no labels. Give it some, or use a collator that makes them.")
        targets = (language_model_targets(batch["input_ids"], *given, IGNORED) != IGNORED).sum()  # type: ignore[call-arg]
        with trainer.accelerator.autocast():
            if parallel.stage:
                summed = parallel.stage.score(batch) * args.pp_size
            else:
                summed = model(**batch, num_items_in_batch=1, use_cache=False).loss
        if parallel.data_rank < len(group):
            nats, count = nats + summed, count + targets
        trainer.control = trainer.callback_handler.on_prediction_step(args, trainer.state, trainer.control)
    total_nats, total_count = parallel.total(nats, count)
    loss = total_nats / total_count if total_count else math.nan
    metrics = {
        "loss": loss,
        "perplexity": perplexity(loss),
        "tokens": round(total_count) // (args.tp_size * args.pp_size),
    }
    return EvalLoopOutput(np.empty(0), None, {f"{prefix}_{name}": value for name, value in metrics.items()}, rows)


def _rows(dataset: Any) -> Iterable[Any]:
    dataset = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
    return (
        dataset
        if isinstance(dataset, torch.utils.data.IterableDataset)
        else map(dataset.__getitem__, range(len(dataset)))
    )


def _groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while group := list(itertools.islice(items, size)):
        yield group
