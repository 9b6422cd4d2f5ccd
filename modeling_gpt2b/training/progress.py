"""What a run shows: one bar on a terminal, and a line for each log entry anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState
from transformers.utils import logging

from .monitor import StepMonitor

logger = logging.get_logger("transformers.gpt2b")

BAR_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


def say(args: Any, message: str) -> None:
    if args.process_index == 0:
        tqdm.write(message, file=sys.stderr)


@contextmanager
def without_library_bars() -> Iterator[None]:
    """Transformers would draw a bar of its own for every checkpoint that it writes or reads."""
    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def replace_stock_progress(trainer: Any) -> None:
    """A notebook keeps Transformers' table. With `disable_tqdm`, a file or a pipe keeps its log of dictionaries."""
    for stock, ours in ((ProgressCallback, ProgressBar), (PrinterCallback, ProgressLines)):
        is_log = stock is PrinterCallback and not sys.stdout.isatty()
        present = [callback for callback in trainer.callback_handler.callbacks if type(callback) is stock]
        if present and not is_log:
            trainer.remove_callback(present[-1])
            trainer.add_callback(ours(trainer.monitor))


class _Progress(TrainerCallback):
    """The whole of each log entry goes to Transformers' logger, at the level `info`."""

    def __init__(self, monitor: StepMonitor) -> None:
        self.monitor = monitor
        self.bar: Any = None
        self._figures: dict[str, str] = {}
        self._began, self._first_step, self._evaluated = time.monotonic(), 0, 0

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.on_train_end()  # a run that raised has left its bar
        self._figures, self._began, self._first_step = {}, time.monotonic(), state.global_step
        wanted = not args.disable_tqdm and logging.is_progress_bar_enabled() and sys.stderr.isatty()
        if wanted and state.is_world_process_zero and state.global_step < state.max_steps:
            self.bar = tqdm(total=state.max_steps, initial=state.global_step, bar_format=BAR_FORMAT, dynamic_ncols=True)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._figures["loss"] = f"loss {self.monitor.latest_loss:.3f}"
        if self.bar is not None:
            self._draw()
            self.bar.update(state.global_step - self.bar.n)

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        self._evaluated += 1
        if self.bar is not None:
            self._figures["held out"] = f"evaluating ({self._evaluated})"
            self._draw()
            self.bar.update(0)

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        logger.info(logs)
        evaluated = {name: value for name, value in logs.items() if name.endswith("_loss") and name != "train_loss"}
        if "loss" in logs:
            self._figures["loss"] = f"loss {logs['loss']:.3f}"
            self._figures["speed"] = f"{logs['tokens_per_second']:,.0f} tokens/s"
            self._figures["rate"] = f"lr {logs['learning_rate']:.1e}"
        if evaluated:
            self._figures["held out"] = ", ".join(
                f"{name.replace('_', ' ')} {value:.3f}" for name, value in evaluated.items()
            )
        self._evaluated = 0
        place = f"step {state.global_step:,}/{state.max_steps:,}"
        if self.bar is not None:
            self._draw()
            self.bar.refresh()
        elif evaluated:
            say(args, f"{place}, {self._figures.pop('held out')}" if state.max_steps else self._figures.pop("held out"))
        elif "loss" in logs:
            seconds_per_step = (time.monotonic() - self._began) / max(state.global_step - self._first_step, 1)
            left = tqdm.format_interval(seconds_per_step * (state.max_steps - state.global_step))
            say(args, f"{place}, {left} left, {self._text()}")

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """`ProgressCallback` would close a second bar here."""

    on_predict = on_evaluate

    def _text(self) -> str:
        """The most wanted first, since a narrow terminal cuts the end."""
        return ", ".join(self._figures[name] for name in ("loss", "speed", "rate", "held out") if name in self._figures)

    def _draw(self) -> None:
        self.bar.set_postfix_str(self._text(), refresh=False)


# Each stands for one of Transformers' own, so `trainer.remove_callback(ProgressCallback)` still silences a run.
class ProgressBar(_Progress, ProgressCallback):
    pass


class ProgressLines(_Progress, PrinterCallback):
    pass
