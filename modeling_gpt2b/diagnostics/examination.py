"""`diagnose`: one watched pass over a batch, which leaves the model as it was."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..layout import real_tokens
from ..loss import IGNORED, language_model_targets
from .findings import find_faults
from .probe import Probe
from .results import Diagnosis
from .summaries import MAP_TOKENS
from .weights import weight_statistics

Batch = Mapping[str, Any] | Tensor | str | Sequence[str]

# A batch's other keys are ignored.
TOKEN_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels")
INPUTS = (*TOKEN_INPUTS, "encoder_hidden_states", "encoder_attention_mask")


def diagnose(
    model: nn.Module, batch: Batch, tokenizer: PreTrainedTokenizerBase | None = None, gradients: bool = True
) -> Diagnosis:
    """Measure every layer of `model` on `batch` in eval mode, and say what looks wrong.

    `batch` is the model's inputs, token ids, or with a `tokenizer` one or more texts. The tokenizer also labels the
    attention maps. A language model is scored on its own input unless the batch has labels. Padding is not counted.
    The model's mode, gradients and hooks and the random state are afterwards as they were.
    """
    core = gpt2b_inside(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = core  # the one would wait for other devices, and the other has compiled the hooks out
    with left_as_found(model):
        inputs = _model_inputs(batch, tokenizer, core.get_input_embeddings().weight.device)
        shaped = inputs["input_ids"] if "input_ids" in inputs else inputs["inputs_embeds"]
        real = _real(shaped, inputs.get("attention_mask"))
        is_language_model = hasattr(core, "lm_head")
        if is_language_model:
            _add_targets(inputs, shaped, real)
        elif core.base_model is core:
            inputs.pop("labels", None)
        reason = _why_no_gradients(core, gradients, "labels" in inputs or "shift_labels" in inputs)

        probe = Probe(core, real, real_tokens(inputs.get("encoder_attention_mask"), 0))
        with probe.watching(), torch.set_grad_enabled(reason is None):
            loss = getattr(model(**inputs, use_cache=False, return_dict=True), "loss", None)
            if reason is None and loss is not None:
                torch.autograd.grad(loss, probe.anchor, allow_unused=True)
        if callable(reshard := getattr(model, "reshard", None)):
            reshard()  # FSDP2 keeps a root's weights gathered until a backward pass
        weights = weight_statistics(core)

    diagnosis = Diagnosis(
        findings=[],
        loss=None if loss is None else loss.item(),
        uniform_loss=math.log(core.config.vocab_size) if is_language_model else None,
        token_count=int(real.sum()),
        no_gradients=reason,
        layers=probe.layers(),
        modules=probe.modules,
        weights=weights,
        tokens=_labels(inputs.get("input_ids"), real, tokenizer),
    )
    diagnosis.findings = find_faults(diagnosis, core.config)
    return diagnosis


def gpt2b_inside(model: nn.Module) -> Any:
    """The model itself, or the one that PEFT, DDP, FSDP or `torch.compile` has wrapped."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            if module.config.model_type == "gpt2b":
                return module
            break
    raise TypeError(f"Diagnostics need a GPT-2B model, not {type(model).__name__}. `gpt2b convert` makes one.")


@contextlib.contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Eval mode. Afterwards each module has its own mode again, and the generators have their state."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(devices=sorted(gpus)), torch.inference_mode(False):
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _model_inputs(batch: Batch, tokenizer: PreTrainedTokenizerBase | None, device: torch.device) -> dict[str, Tensor]:
    if isinstance(batch, str) or (isinstance(batch, Sequence) and any(isinstance(text, str) for text in batch)):
        if tokenizer is None:
            raise ValueError("Text needs a tokenizer. Pass `tokenizer`, or give token ids.")
        rows = tokenizer([batch] if isinstance(batch, str) else list(batch))["input_ids"]
        ids = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=-1)
        batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
    given = batch if isinstance(batch, Mapping) else {"input_ids": batch}
    place = "cpu" if device.type == "meta" else device  # an offloaded model moves its inputs itself
    # Copies, since tensors that were made in inference mode cannot take part in a backward pass.
    inputs = {
        name: torch.as_tensor(given[name]).detach().to(place, copy=True)
        for name in INPUTS
        if given.get(name) is not None
    }
    if "input_ids" not in inputs and "inputs_embeds" not in inputs:
        raise ValueError(f"The batch needs `input_ids` or `inputs_embeds`, but has {list(given)}.")
    if "input_ids" in inputs and inputs["input_ids"].ndim == 1:
        return {name: tensor[None] for name, tensor in inputs.items()}
    return inputs


def _real(shaped: Tensor, attention_mask: Tensor | None) -> Tensor:
    if shaped.ndim < 2 or not shaped.numel():
        raise ValueError(f"The batch is empty (shape {tuple(shaped.shape)}). Give at least two tokens.")
    if attention_mask is None or attention_mask.ndim != 2:
        return shaped.new_ones(shaped.shape[:2], dtype=torch.bool)
    if attention_mask.shape != shaped.shape[:2]:
        raise ValueError(
            f"`attention_mask` has shape {tuple(attention_mask.shape)}, but the input has {tuple(shaped.shape[:2])}."
        )
    if not attention_mask.any():
        raise ValueError("The batch is all padding. Give at least two tokens that `attention_mask` keeps.")
    return attention_mask != 0


def _add_targets(inputs: dict[str, Tensor], shaped: Tensor, real: Tensor) -> None:
    if "labels" not in inputs and "shift_labels" not in inputs:
        if "input_ids" not in inputs:
            return
        inputs["labels"] = inputs["input_ids"].masked_fill(~real, IGNORED)
    labels, shifted, mask, positions = map(inputs.get, ("labels", "shift_labels", "attention_mask", "position_ids"))
    if (language_model_targets(shaped, labels, shifted, mask, positions, IGNORED) == IGNORED).all():
        raise ValueError("The batch has no token to predict. Give at least two in a row, and labels other than -100.")


def _why_no_gradients(model: Any, wanted: bool, has_loss: bool) -> str | None:
    if not wanted:
        return "none were asked for"
    if getattr(model.config, "quantization_config", None):
        return "the model is quantized"
    return None if has_loss else "without a head and labels there is no loss"


def _labels(ids: Tensor | None, real: Tensor, tokenizer: PreTrainedTokenizerBase | None) -> list[str]:
    shown = real[0].nonzero()[:MAP_TOKENS, 0]
    numbers = (shown if ids is None else ids[0, shown]).tolist()
    if tokenizer is None or ids is None:
        return [str(number) for number in numbers]
    return [str(tokenizer.decode([number])) for number in numbers]
