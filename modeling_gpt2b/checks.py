"""Clear errors for bad input, made without stalling a GPU on every step or breaking `torch.compile`.

A batch is counted with `.shape[0]`, here and in the model: `len` would fix its size in an exported program.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.utils import logging

from .configuration_gpt2b import GPT2BConfig

_this_thread = threading.local()


@contextmanager
def reading_no_values() -> Iterator[None]:
    """Take the routes that a captured graph does. Its rehearsal must, or they would first be set up while capturing."""
    _this_thread.is_blind = True
    try:
        yield
    finally:
        _this_thread.is_blind = False


def is_recording() -> bool:
    """Whether `cpu_graph.py` is recording a step, and no other mode is watching."""
    return torch._C._len_torch_dispatch_stack() == 1 and hasattr(torch._C._get_dispatch_stack_at(0), "records_graph")


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on values here: not while a graph is traced or captured, nor on fake tensors."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or tensor.is_meta or is_recording():
        return False
    if isinstance(tensor, torch._subclasses.FakeTensor) or torch._C._are_functorch_transforms_active():
        return False
    if getattr(_this_thread, "is_blind", False):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_range(values: Tensor, limit: int, describe: Callable[[object], str], may_wait: bool) -> None:
    """Require 0 <= values < limit. Unless `may_wait`, a GPU checks by itself, and cannot name the value."""
    if not can_read(values):
        return
    lowest, highest = values.aminmax()
    if values.is_cuda and not may_wait:
        torch._assert_async((lowest >= 0) & (highest < limit), describe("(unread)"))
    elif lowest.item() < 0 or highest.item() >= limit:
        raise ValueError(describe((lowest if lowest < 0 else highest).item()))


def check_token_ids(ids: Tensor, vocab_size: int, may_wait: bool, name: str = "Token id") -> None:
    def describe(token: object) -> str:
        return (
            f"{name} {token} is outside the vocabulary of {vocab_size} tokens. Use the model's own tokenizer, "
            "or call `resize_token_embeddings` after adding tokens."
        )

    check_range(ids, vocab_size, describe, may_wait)


def past_context(length: object, limit: int, what: str = "The input", remedy: str = "Shorten it") -> str:
    return (
        f"{what} needs {length} positions, but the model has learned {limit} (`max_position_embeddings`). "
        f"{remedy}, or extend the context with `gpt2b convert --context`."
    )


def wrong_mask_length(given: int, length: int, past: int) -> str:
    return (
        f"`attention_mask` has length {given}, but the input has {length} tokens and the cache {past}. "
        f"Give a mask of length {past + length}."
    )


def check_positions(positions: Tensor, limit: int, may_wait: bool) -> None:
    def describe(position: object) -> str:
        if isinstance(position, int) and position < 0:
            return f"`position_ids` holds {position}. Positions count from 0."
        return past_context(position + 1 if isinstance(position, int) else "more", limit)

    check_range(positions, limit, describe, may_wait)


def check_shapes(
    config: GPT2BConfig,
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    kwargs: Mapping[str, object],
) -> None:
    if position_ids is None and (kwargs.get("cu_seq_lens_q") is not None or kwargs.get("seq_idx") is not None):
        raise ValueError("Packed documents are told apart by restarts in `position_ids`, so pass those too.")
    given = input_ids if inputs_embeds is None else inputs_embeds
    if given is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`.")
    if not isinstance(given, Tensor):
        raise TypeError(f'The input is a {type(given).__name__}, not a tensor. Tokenize with `return_tensors="pt"`.')
    if isinstance(token_types := kwargs.get("token_type_ids"), Tensor):
        check_range(token_types, 1, lambda _: "GPT-2B has no `token_type_ids`. Mark parts with tokens instead.", False)
    shape = tuple(given.shape)
    if given.numel() == 0:
        raise ValueError(f"The input is empty (shape {shape}). Give at least one token.")
    if input_ids is not None and (input_ids.ndim != 2 or input_ids.dtype not in (torch.long, torch.int)):
        raise ValueError(f"`input_ids` must be integers of shape [batch, tokens], but is {given.dtype} {shape}.")
    if inputs_embeds is not None and shape[2:] != (config.hidden_size,):
        raise ValueError(f"`inputs_embeds` must have shape [batch, tokens, {config.hidden_size}], but has {shape}.")
    batch, length = shape[:2]
    if isinstance(attention_mask, Tensor) and not (
        (attention_mask.ndim == 2 and attention_mask.shape[0] == batch)
        or (attention_mask.ndim == 4 and attention_mask.shape[0] in (1, batch))
    ):
        raise ValueError(
            f"`attention_mask` has shape {tuple(attention_mask.shape)}, but the input has {batch} rows. "
            "Give [batch, tokens] or [batch, 1, queries, keys]."
        )
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2 and attention_mask.dtype != torch.bool:
        remedy = "Use 1 for a token and 0 for padding, and `position_ids` for packed documents."
        check_range(attention_mask, 2, lambda value: f"`attention_mask` holds {value}. {remedy}", False)
    if not isinstance(attention_mask, Tensor | dict | None):
        raise TypeError(f"`attention_mask` is a {type(attention_mask).__name__}. Give a tensor of 1 and 0.")
    if position_ids is not None and tuple(position_ids.shape) not in ((batch, length), (1, length)):
        raise ValueError(
            f"`position_ids` has shape {tuple(position_ids.shape)}, but the input needs {(batch, length)}."
        )


def check_encoder_states(config: GPT2BConfig, states: Tensor, batch: int) -> None:
    if not config.add_cross_attention:
        raise ValueError("`encoder_hidden_states` needs a model built with `add_cross_attention=True`.")
    width = config.cross_attention_hidden_size or config.hidden_size
    if states.ndim != 3 or (states.shape[0], states.shape[2]) != (batch, width):
        raise ValueError(
            f"`encoder_hidden_states` has shape {tuple(states.shape)}, but [{batch}, tokens, {width}] is needed. "
            "For an encoder of another width, set `cross_attention_hidden_size`."
        )


def check_cache_rows(cache: Cache | None, batch: int) -> None:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    keys = getattr(layers[0], "keys", None) if layers else None
    if isinstance(keys, Tensor) and keys.ndim == 4 and keys.shape[0] != batch:
        raise ValueError(
            f"The cache holds {keys.shape[0]} rows, but the input has {batch}. Use a new cache for a new batch."
        )


class EndTokenCheck:
    """Says once that a collator hides the end tokens. Reading a batch stalls a GPU, so only the first few are read."""

    batches_left = 8

    def __call__(
        self,
        end_tokens: int | list[int] | None,
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: object,
        position_ids: Tensor | None,
    ) -> None:
        if not can_read(input_ids) or not self.batches_left or end_tokens is None:
            return
        self.batches_left -= 1
        is_end = torch.isin(input_ids, torch.tensor(end_tokens, device=input_ids.device))
        is_scored = labels.to(input_ids.device) >= 0
        is_hidden = is_end[:, 1:] & is_scored[:, :-1]  # an end token after text that is learned
        if isinstance(attention_mask, Tensor) and attention_mask.shape == input_ids.shape:
            is_hidden &= attention_mask[:, 1:] != 0
        if position_ids is not None:  # the same token may start the next packed document
            is_hidden &= position_ids[:, 1:] > position_ids[:, :-1]
        if (is_end & is_scored).any():
            self.batches_left = 0
        elif is_hidden.any():
            self.batches_left = 0
            logging.get_logger("transformers.gpt2b").warning(
                "Every end token in this batch has the label -100, so the model will not learn to stop. "
                "`DataCollatorForLanguageModeling` does that where the padding token is the end token. Give the "
                "tokenizer another `pad_token`, or give each row `labels` and use `DataCollatorForSeq2Seq`."
            )
