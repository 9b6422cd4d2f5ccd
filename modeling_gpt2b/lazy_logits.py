"""Logits that cost nothing until someone reads them, and are then right and differentiable."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .training_ops import first_order_only

WITHOUT_LABELS = "Call the model without `labels`, and compute the loss from its logits."


class _Recipe:
    """Shared by a lazy tensor and its detached views, so that the product is taken once."""

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        self.hidden, self.weight = hidden, weight
        self.logits: Tensor | None = None

    def compute(self) -> Tensor:
        if self.logits is None:
            with torch.autocast(self.hidden.device.type, enabled=False):
                self.logits = (self.hidden @ self.weight.T).to(torch.promote_types(self.hidden.dtype, torch.float32))
        return self.logits


class LazyLogits(Tensor):
    """A tensor without storage. It is float32, which is what Accelerate would otherwise convert it to on every step."""

    recipe: _Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, recipe: _Recipe) -> "LazyLogits":
        hidden = recipe.hidden
        shape, dtype = (*hidden.shape[:-1], len(recipe.weight)), torch.promote_types(hidden.dtype, torch.float32)
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)
        lazy.recipe = recipe
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].recipe)
        if func is torch.ops.aten.clone.default and args[0].recipe.logits is None:  # DDP clones a model's outputs
            return cls(_Recipe(args[0].recipe.hidden, args[0].recipe.weight))
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.recipe.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)

    # These reach for the storage without going through an operator.
    def data_ptr(self) -> int:
        return self.recipe.compute().data_ptr()

    def untyped_storage(self) -> Any:
        return self.recipe.compute().untyped_storage()

    def tolist(self) -> Any:
        return self.recipe.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._dense().numpy(force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._dense())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._dense().__deepcopy__(memo)

    def _dense(self) -> Tensor:
        return self.recipe.compute().detach().requires_grad_(self.requires_grad)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, snapshot: Tensor) -> Tensor:
        ctx.recipe = _Recipe(hidden.detach().to(snapshot.dtype), snapshot)
        ctx.set_materialize_grads(False)
        return LazyLogits(_Recipe(ctx.recipe.hidden, snapshot))

    @staticmethod
    @first_order_only(WITHOUT_LABELS)
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        hidden, weight = ctx.recipe.hidden, ctx.recipe.weight
        grad = grad.to(weight.dtype)
        grad_weight = grad.flatten(0, -2).T @ hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return grad @ weight, grad_weight, None


def lazy_logits(hidden: Tensor, weight: Tensor, snapshot: Tensor) -> Tensor:
    """`hidden @ weight.T`. `snapshot` is a copy of `weight`, which keeps the values right after an optimizer step."""
    return _Defer.apply(hidden, weight, snapshot)
