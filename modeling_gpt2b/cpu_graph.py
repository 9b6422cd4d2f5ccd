"""The CPU's twin of a CUDA graph: run a function once, then repeat its work on the same memory without its Python.

Neighbouring kernel launches are replayed in one native call. PyTorch's own operations are called again in between.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .cpu_runtime import recorder, run

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    return [tensor for value in values for tensor in _tensors(value)] if isinstance(values, tuple | list) else []


def _again(operation: Any, arguments: Any, options: Any, targets: list[Tensor]) -> None:
    results = operation(*arguments, **options)
    if targets:
        for target, result in zip(targets, _tensors(results), strict=True):
            target.copy_(result)


class Graph(TorchDispatchMode):
    """Runs `function` and keeps its `result`. The function must not branch on its tensors' values."""

    records_graph = True

    def __init__(self, function: Callable[[], Tensor]) -> None:
        super().__init__()
        self.actions: list[Callable[[], None]] = []
        self.operands: list[Any] = []  # launches hold bare addresses, so their tensors are kept alive here
        recorder.launches = []
        try:
            with self:
                self.result = function()
            self._gather_launches()
        finally:
            recorder.launches = None

    def replay(self) -> Tensor:
        with torch.inference_mode():
            for action in self.actions:
                action()
        return self.result

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        results = operation(*arguments, **options)
        targets, mutates = _tensors(results), operation._schema.is_mutable
        if not mutates:
            if isinstance(results, int | float):
                raise RuntimeError(f"{operation} reads a tensor's value, which a replay cannot repeat.")
            is_view = operation.is_view and targets[0].untyped_storage() is arguments[0].untyped_storage()
            if is_view or not targets or operation._opname in _ALLOCATIONS:
                return results
        self._gather_launches()
        self.actions.append(partial(_again, operation, arguments, options, [] if mutates else targets))
        return results

    def _gather_launches(self) -> None:
        if recorder.launches:
            steps, operands = zip(*recorder.launches, strict=True)
            self.actions.append(partial(run, b"".join(steps), sys.maxsize))
            self.operands.append(operands)
            recorder.launches.clear()
