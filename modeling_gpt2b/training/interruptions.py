"""Turns Ctrl-C and SIGTERM into a stop between two steps, where a checkpoint can be written."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

from transformers import TrainerCallback

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A scheduler signals every process of a job, and the launcher then passes its own signal on to them as well.
ECHO_SECONDS = 2.0


class Interrupted(BaseException):
    """Leaves `Trainer`'s loop while the weights, the optimizer and the state all belong to one step."""


class Interruption(TrainerCallback):
    def __init__(self, processes: int) -> None:
        self.processes = processes
        self.is_agreed = False  # whether all processes know that one of them was signalled
        self._signal: int | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    @property
    def is_signalled(self) -> bool:
        return self._signal is not None

    @contextmanager
    def watching(self, enabled: bool) -> Iterator[None]:
        """Only the main thread may handle signals, and one that is ignored, as in a background job, stays so."""
        self._signal, self.is_agreed, self._process = None, False, os.getpid()
        if enabled and threading.current_thread() is threading.main_thread():
            handled = [number for number in SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._previous = {number: signal.signal(number, self._handle) for number in handled}
        try:
            yield
        finally:
            self._restore_handlers()
            self._signal, self.is_agreed = None, False

    def _restore_handlers(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child has inherited this handler, and has nothing to save
            self._restore_handlers()
            signal.raise_signal(number)
        elif self._signal is None:
            self._signal, self._received_at = number, time.monotonic()
            with suppress(OSError):  # `print` could be what was interrupted
                os.write(2, b"\nSaving a checkpoint, then stopping. A second signal stops at once.\n")
        elif self.processes == 1 or time.monotonic() - self._received_at > ECHO_SECONDS:
            self._signal = number
            self.exit()

    def stop_if_asked(self) -> None:
        """Several processes must stop at the same place, so they wait until a step has spread the news."""
        if self.is_agreed or (self.is_signalled and self.processes == 1):
            raise Interrupted

    def on_prediction_step(self, args: Any, *rest: Any, **kwargs: Any) -> None:
        if args.metric_for_best_model is None:  # otherwise the run's outcome depends on this evaluation
            self.stop_if_asked()

    on_epoch_end = on_prediction_step

    def exit(self) -> NoReturn:
        """Do what the signal would have done: `KeyboardInterrupt`, the program's own handler, or an exit."""
        number = self._signal or signal.SIGTERM
        previous = self._previous.get(number)
        self._restore_handlers()
        if callable(previous):
            previous(number, None)
        raise SystemExit(128 + number)


def shield_worker(worker_id: int) -> None:
    """A signal to the whole job must not kill a loader's worker, or the run would fail before it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()

    def exit_when_the_parent_asks() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=exit_when_the_parent_asks, daemon=True).start()
