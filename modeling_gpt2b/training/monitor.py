"""Watches each optimizer step: keeps a non-finite one from the weights, updates the average, and times the work."""

import math
import time
import warnings
from typing import Any

import transformers
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState

from .arguments import GPT2BTrainingArguments
from .ema import WeightAverage
from .interruptions import Interruption
from .memory import GIB, peak_memory
from .parallel import Parallelism


def unsupported_trainer(method: str) -> RuntimeError:
    return RuntimeError(
        f"GPT2BTrainer relies on Trainer.{method}, which Transformers {transformers.__version__} no longer uses, so "
        "training would be wrong. Upgrade gpt2b, or install an earlier Transformers."
    )


class StepMonitor(TrainerCallback):
    def __init__(self, parallel: Parallelism, interruption: Interruption) -> None:
        self.parallel, self.interruption = parallel, interruption
        self.latest_loss = math.nan
        self.ema: WeightAverage | None = None
        self.failures = 0  # in a row
        self._loss: Tensor | float = 0.0
        self._tokens, self._seconds = 0, 0.0
        self._step_began = self._saved_at = time.monotonic()
        self._save_is_due = self._has_failed = self._step_is_checked = False

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.failures, self._saved_at = 0, time.monotonic()
        state.compute_steps(args, state.max_steps)  # Trainer would keep a checkpoint's intervals, not the user's

    def begin_step(self) -> None:
        self._loss, self._step_began, self._step_is_checked = 0.0, time.monotonic(), False

    def add_batch(self, loss: Tensor, tokens: int) -> None:
        self._loss, self._tokens = self._loss + loss, self._tokens + tokens

    def step_is_sound(self, args: GPT2BTrainingArguments, step: int, grad_norm: Tensor) -> bool:
        """All processes reach the same verdict, and agree in the same exchange on whether to save or to stop."""
        is_due = 0 < 60 * args.save_minutes < time.monotonic() - self._saved_at and args.save_strategy != "no"
        loss, norm, due, signals = self.parallel.total(self._loss, grad_norm, is_due, self.interruption.is_signalled)
        self._save_is_due, self.interruption.is_agreed, self._step_is_checked = due > 0, signals > 0, True
        self.latest_loss = loss / args.world_size
        if math.isfinite(loss + norm):
            self.failures = 0
        elif not (math.isfinite(loss) and args.mixed_precision == "fp16"):  # loss scaling overflows by design
            self.failures, self._has_failed = self.failures + 1, True
            if self.failures >= args.max_nonfinite_steps:
                raise FloatingPointError(
                    f"The loss or its gradient was NaN or infinite for {self.failures} steps in a row, up to step "
                    f"{step}. No weight or checkpoint took those steps. Lower the learning rate, or check the data."
                )
            warnings.warn(f"Step {step} is skipped: its loss or gradient is NaN or infinite.", stacklevel=1)
        return math.isfinite(loss + norm)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """A public hook, which makes sure that `Trainer` still calls the private one that finishes the gradients."""
        if not self._step_is_checked:
            raise unsupported_trainer("_get_grad_norm")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        is_last = state.global_step >= state.max_steps
        if self.ema and not self.failures and (state.global_step % args.ema_every == 0 or is_last):
            self.ema.update()
        self._seconds += time.monotonic() - self._step_began
        control.should_save |= self._save_is_due
        control.should_log |= is_last and args.logging_strategy != "no"

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self._saved_at = time.monotonic()

    def measurements(self, args: GPT2BTrainingArguments) -> dict[str, float]:
        """Since the last call. Evaluation and saving do not count as time spent."""
        rate = self._tokens * args.data_parallel_size / max(self._seconds, 1e-9)
        # `Trainer` logs a non-finite loss as the mean so far, which can be a perfect 0.
        failure = {"loss": math.nan, "perplexity": math.nan} if self._has_failed else {}
        self._tokens, self._seconds, self._has_failed = 0, 0.0, False
        peak = round(peak_memory(args.device) / GIB, 2)
        return {"tokens_per_second": round(rate, 1), "peak_memory_gib": peak, **failure}
