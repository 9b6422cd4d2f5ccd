"""Diagnostics during training. They are an extra pass over the step's own batch, so the run itself does not change."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.utils import logging

from .alarms import Alarm, LossWatch, first_affected
from .examination import INPUTS, diagnose, gpt2b_inside, left_as_found
from .excerpts import Inputs, row_count, some_rows, some_tokens, with_targets
from .results import Diagnosis

logger = logging.get_logger("transformers.gpt2b")

# Thousands of figures are for a dashboard.
_CONSOLES = ("PrinterCallback", "ProgressCallback", "NotebookProgressCallback")


class DiagnosticsCallback(TrainerCallback):
    """Use as `trainer.add_callback(DiagnosticsCallback(trainer))`.

    At the first step and every `every` steps, it sends the statistics of up to `max_tokens` tokens to the trainer's
    reporters, and keeps them as `latest`. A loss spike, or a loss or gradient that is not finite, is looked into before
    the optimizer's step, logged as a warning and added to `alarms`.
    """

    def __init__(self, trainer: Any, every: int = 500, max_tokens: int = 512) -> None:
        if not hasattr(trainer, "callback_handler"):
            raise TypeError("Pass the trainer first: trainer.add_callback(DiagnosticsCallback(trainer, every=500)).")
        if every < 1 or max_tokens < 2:
            raise ValueError(f"`every` must be at least 1 and `max_tokens` at least 2, not {every} and {max_tokens}.")
        is_sharded = getattr(trainer.args, "is_sharded", False)  # by GPT2BTrainer
        is_sharded_otherwise = not is_sharded and any(hasattr(p, "to_local") for p in trainer.model.parameters())
        has_stages = getattr(trainer.args, "pp_size", 1) > 1
        if has_stages or is_sharded_otherwise or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise ValueError(
                "DiagnosticsCallback works on one device, with DDP, and with GPT2BTrainer's FSDP and tensor "
                "parallelism. For this run, use `gpt2b diagnose` on its checkpoints."
            )
        gpt2b_inside(trainer.model)
        self.trainer, self.every, self.max_tokens = trainer, every, max_tokens
        self._shards = trainer.parallel if is_sharded else None
        self._hooks: list[Any] = []
        self._reset()

    @property
    def _model(self) -> Any:
        return self.trainer.model if self._shards is None else self._shards.root

    def _reset(self) -> None:
        self.latest: Diagnosis | None = None
        self.alarms: list[Alarm] = []
        self._watch, self._in_trouble, self._is_first_step = LossWatch(), False, True
        self._sound: tuple[Diagnosis | None, int] = None, 0  # the last diagnosis of a step without trouble
        self._unsent: dict[str, float] = {}
        # Of the step that is running:
        self._batches: list[Inputs] = []
        self._losses: list[Tensor] = []
        self._losses_add_up = False
        self._gradient: Tensor | float = 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.on_train_end()  # a run that raised has left its hooks
        self._reset()
        # No kernel gives way to either hook, as it would to one on a layer.
        model = self.trainer.model
        self._hooks.append(model.register_forward_hook(self._keep_batch, with_kwargs=True))
        trained = (weight for weight in gpt2b_inside(model).base_model.layers.parameters() if weight.requires_grad)
        if (earliest := next(trained, None)) is not None:  # a NaN in a later layer's gradient ends up here too
            self._hooks.append(earliest.register_hook(self._keep_gradient))

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._batches, self._losses, self._gradient = [], [], 0.0

    @torch.compiler.disable
    def _keep_batch(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if model.training and torch.is_grad_enabled():
            given = {"input_ids": args[0], **kwargs} if args else kwargs
            self._batches.append({name: given[name].detach() for name in INPUTS if given.get(name) is not None})
            self._losses_add_up = kwargs.get("num_items_in_batch") is not None
            if (loss := getattr(output, "loss", None)) is not None:
                self._losses.append(loss.detach().clone())  # Trainer scales the original in place

    @torch.compiler.disable
    def _keep_gradient(self, gradient: Tensor) -> None:
        self._gradient = self._gradient + gradient.detach().sum()

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """The weights are still those that gave this step's loss."""
        if not self._batches:
            return
        step, losses = state.global_step + 1, [float(loss) for loss in self._losses]
        # Under fp16 the loss scale is raised until the gradients overflow.
        trouble = None if args.fp16 or math.isfinite(self._gradient) else "the gradient is not finite"
        if losses:
            trouble = self._watch.trouble_with(sum(losses) / (1 if self._losses_add_up else len(losses))) or trouble
        if self._shards is not None and self._shards.total(trouble is not None)[0]:  # all must take part in a pass
            trouble = trouble or "another process has met a spike or a value that is not finite"
        if losses or trouble:
            self._note(step, trouble, self._batches[_worst(losses)])
        if self._is_first_step or step % self.every == 0:
            self._is_first_step = False
            self._measure(step)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._unsent and state.is_world_process_zero:
            for reporter in self.trainer.callback_handler.callbacks:
                if not any(kind.__name__ in _CONSOLES for kind in type(reporter).__mro__):
                    reporter.on_log(args, state, control, logs=dict(self._unsent), **kwargs)
        self._unsent = {}

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """With label smoothing or a custom loss the model returns none, and only the logged means can be judged."""
        if "loss" in kwargs["logs"] and self._batches and not self._losses:
            self._note(state.global_step, self._watch.trouble_with(float(kwargs["logs"]["loss"])), self._batches[-1])

    def _note(self, step: int, trouble: str | None, batch: Inputs) -> None:
        """Only the first step of a bad stretch is looked into. It is the one that shows the cause."""
        is_new, self._in_trouble = trouble is not None and not self._in_trouble, trouble is not None
        if is_new and (diagnosis := self._diagnose(step, lambda: self._worst_row(batch))):
            layer, explanation = first_affected(diagnosis, *self._sound)
            self.alarms.append(Alarm(step, layer, f"Step {step}: {trouble}. {explanation}", diagnosis))
            logger.warning(self.alarms[-1].message)
            if layer is not None:
                self._unsent["diagnostics/first_layer_affected"] = layer

    def _measure(self, step: int) -> None:
        if diagnosis := self._diagnose(step, lambda: some_tokens(self._batches[0], self.max_tokens)):
            if not self._in_trouble:
                for finding in diagnosis.findings_since(self.latest) if self.trainer.is_world_process_zero() else ():
                    logger.warning(f"Step {step}. {finding}")
                self._sound = diagnosis, step
            self.latest = diagnosis
            self._unsent |= {f"diagnostics/{name}": value for name, value in diagnosis.scalars().items()}

    def _diagnose(self, step: int, choose_batch: Callable[[], Inputs]) -> Diagnosis | None:
        try:
            return diagnose(self._model, choose_batch())
        except (ValueError, RuntimeError) as error:  # such as too little memory, which is no reason to end a run
            logger.warning(f"Step {step} could not be diagnosed: {error}")
            return None

    def _worst_row(self, batch: Inputs) -> Inputs:
        """One row, since a run with activation checkpointing has no room for the activations of all."""
        rows, model = [some_rows(batch, slice(row, row + 1)) for row in range(row_count(batch))], self._model
        with left_as_found(model), torch.no_grad():
            outputs = (model(**row, use_cache=False, return_dict=True) for row in rows)
            scores = [float(output.logits.abs().max() if output.loss is None else output.loss) for output in outputs]
        return with_targets(rows[_worst(scores)])


def _worst(losses: list[float]) -> int:
    return max(range(len(losses)), key=lambda index: (math.isnan(losses[index]), losses[index]), default=0)
