"""The kernels that have a backward pass. `ops.py` offers them plain tensors, and each declines by returning None."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel_checks import dropout_kernel, training_matmul
from .kernel_inputs import ACTIVATIONS, Norm, Projection

try:
    from .cpu_training import Dropout, Linear
except ImportError:
    Dropout = Linear = None  # type: ignore[assignment, misc]

# Below these, PyTorch's own operators are done before a kernel has been launched from Python.
FEWEST_ROWS, FEWEST_MULTIPLICATIONS, FEWEST_DROPPED = 32, 2**23, 2**12
_DTYPES = (torch.float32, torch.bfloat16)


def draw_seed() -> int:
    """A seed from PyTorch's global generator, which activation checkpointing restores before it computes again."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def first_order_only(remedy: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Refuse to record a backward pass. PyTorch's `once_differentiable` leaves out terms silently after a loss."""

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def checked(ctx: Any, *grads: Any) -> Any:
            if torch.is_grad_enabled() and any(grad is not None for grad in grads):
                raise RuntimeError(f"A fused step of GPT-2B has no second derivative (`create_graph=True`). {remedy}")
            return backward(ctx, *grads)

        return checked

    return decorate


def project_with_grad(
    x: Tensor, projections: Sequence[Projection], norm: Norm | None, activation: str | None, residual: Tensor | None
) -> Sequence[Tensor] | None:
    """`ops.project` where gradients are on, or autocast is."""
    dense = all(part.format == "dense" and part.weight.ndim == 2 for part in projections)
    if not dense or not all(_suits(x, part.weight, part.bias) for part in projections):
        return None
    if norm is not None and norm.centered:
        x = F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)
    elif norm is not None:
        x = F.rms_norm(x.to(norm.weight.dtype), norm.weight.shape, norm.weight, norm.eps)
    parameters = [tensor for part in projections for tensor in (part.weight, part.bias)]
    x = x.to(_precision(x))
    outputs = Linear.apply(x, [x.numel() // x.shape[-1]], _recipe(x), *parameters)
    if activation is not None:
        activate = functools.partial(_activate, activation)
        outputs = [_with_recipe(activate(*outputs), activate, outputs)]
    return outputs if residual is None else [residual + outputs[0]]


def drop_with_grad(x: Tensor, probability: float, residual: Tensor | None, scale: float) -> Tensor | None:
    """`ops.drop` in training."""
    if Dropout is None or not 0 < probability < 1 or x.numel() < FEWEST_DROPPED or not _is_plain(x):
        return None
    if residual is not None and not (_is_plain(residual) and residual.shape == x.shape):
        return None
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if not dropout_kernel.passes(x.device, Dropout, x.dtype, dtype):
        return None
    draw = draw_seed(), probability, scale
    dropped = Dropout.apply(x, residual, draw, dtype)
    if residual is not None or (recipe := _recipe(x)) is None:
        return dropped
    make, sources = recipe
    return _with_recipe(dropped, lambda *inputs: Dropout.apply(make(*inputs), None, draw, dtype), sources)


def grouped_linear_with_grad(x: Tensor, ends: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor | None:
    """`ops.grouped_linear`. `ends` says where each group's rows end."""
    if not _suits(x, weights, biases):
        return None
    return Linear.apply(x.to(_precision(x)), ends.tolist(), None, weights, biases)[0]


def _activate(name: str, first: Tensor, second: Tensor | None = None) -> Tensor:
    return ACTIVATIONS[name](first) if second is None else ACTIVATIONS[name](first) * second


def _with_recipe(x: Tensor, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Note that `x` is `function(*inputs)`. Autograd keeps those inputs anyway, so the next layer need not keep `x`."""
    if x.requires_grad:
        x.gpt2b_recipe = (function, inputs), x._version  # type: ignore[attr-defined]
    return x


def _recipe(x: Tensor) -> Any:
    """What `_with_recipe` noted, unless a hook has changed `x` in place since."""
    recipe, version = getattr(x, "gpt2b_recipe", (None, None))
    return recipe if recipe is not None and version == x._version else None


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype in _DTYPES and x.layout == torch.strided


def _precision(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Kernels read memory unchecked. What does not fit gets PyTorch's own error."""
    if Linear is None or not (_is_plain(x) and _is_plain(weight)) or _precision(x) not in _DTYPES:
        return False
    return (
        x.shape[-1:] == weight.shape[-1:]
        and (bias is None or (_is_plain(bias) and bias.shape == weight.shape[:-1]))
        and (x.dtype == weight.dtype or torch.is_autocast_enabled("cpu"))
        and x.numel() >= FEWEST_ROWS * x.shape[-1]
        and x.numel() * weight.shape[-2] >= FEWEST_MULTIPLICATIONS
        and training_matmul.passes(x.device, Linear, _precision(x), weight.dtype)
    )
