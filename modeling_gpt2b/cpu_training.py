"""Linear layers and dropout with their backward passes, by the product that is fastest on this CPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .cpu_dropout import drop_and_add, dropout_rule
from .cpu_linear import NOTHING
from .cpu_matmul import WORKSPACE, matrix_product
from .cpu_runtime import thread_count
from .cpu_vectors import FEATURES
from .huge_pages import allocate

# PyTorch gives float32 products to MKL, which runs at half speed on AMD's CPUs, the only ones with SSE4a.
OWN_FLOAT32 = "sse4a" in FEATURES
# Without these instructions, PyTorch's bfloat16 products are several times slower than its float32 ones.
NATIVE_BFLOAT16 = not FEATURES.isdisjoint({"avx512bf16", "amx-bf16", "bf16"})
_FEWEST_OWN_ROWS = 32


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else allocate(x.shape, dtype).copy_(x)


def product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None, adds: bool = False) -> None:
    """`out = left @ right + bias`, or `+=` without a bias. `out` is contiguous, and may have another precision."""
    if torch.is_grad_enabled():  # A second derivative is being recorded.
        (out.add_ if adds else out.copy_)(left @ right if bias is None else left @ right + bias)
        return
    if left.dtype == torch.bfloat16 and not NATIVE_BFLOAT16:
        left, right = left.float(), right.float()
    if left.dtype != out.dtype:
        sums = allocate(out.shape, left.dtype)
        product(sums, left, right, bias)
        drop_and_add(sums, out if adds else NOTHING[out.dtype], out, out.numel(), 0, dropout_rule(0))
    elif OWN_FLOAT32 and out.dtype == torch.float32 and min(*left.shape, right.shape[1]) >= _FEWEST_OWN_ROWS:
        left, right = (part if 1 in part.stride() else part.contiguous() for part in (left, right.T))
        bias = NOTHING[out.dtype] if bias is None else bias.float().contiguous()
        threads = thread_count()
        workspace, sizes = allocate((threads, WORKSPACE), out.dtype), (*out.shape, left.shape[1])
        matrix_product(
            out, (left, *left.stride()), (right, *right.stride()), sizes, adds, bias, workspace, threads=threads
        )
    elif bias is None:
        out.addmm_(left, right, beta=int(adds))
    else:
        torch.addmm(bias.to(out.dtype), left, right, out=out)


class Linear(torch.autograd.Function):
    """Rows through several layers, given as weight, bias, weight, bias... at any precision.

    Each weight may be a stack, whose matrices take the rows up to their `ends` in turn. A weight is rounded to the
    rows' precision when it is used, so no rounded copy is kept. A `recipe`, (function, inputs), makes the rows again,
    so they are not kept either.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Sequence[int], recipe: Any, *parameters: Any) -> tuple[Tensor, ...]:
        ctx.groups = [slice(*pair) for pair in itertools.pairwise((0, *ends))]
        ctx.biases = [None if bias is None else bias.shape for bias in parameters[1::2]]
        weights, rows = parameters[::2], x.reshape(-1, x.shape[-1])
        ctx.remake, sources = recipe or (lambda rows: rows, (x,))
        ctx.save_for_backward(*weights, *(sources if any(ctx.needs_input_grad[3::2]) else ()))
        outputs = tuple(allocate((*x.shape[:-1], weight.shape[-2]), x.dtype) for weight in weights)
        with torch.autocast("cpu", enabled=False):
            for out, weight, bias in zip(outputs, weights, parameters[1::2], strict=True):
                for index, group in _in_use(ctx.groups):
                    part = None if bias is None else bias.reshape(len(ends), -1)[index]
                    product(out.view(len(rows), -1)[group], rows[group], _matrix(weight, index, x.dtype).T, part)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weights, sources = saved[: len(grad_outputs)], saved[len(grad_outputs) :]
        x: Any = ctx.remake(*sources) if sources else None
        wanted, dtype, width = ctx.needs_input_grad, grad_outputs[0].dtype, weights[0].shape[-1]
        grad_x = allocate((*grad_outputs[0].shape[:-1], width), dtype) if wanted[0] else None
        grads: list[Tensor | None] = []
        with torch.autocast("cpu", enabled=False):
            for layer, (grad, weight, bias_shape) in enumerate(zip(grad_outputs, weights, ctx.biases, strict=True)):
                grad = grad.reshape(-1, grad.shape[-1])
                if grad_x is not None:
                    for index, group in _in_use(ctx.groups):
                        matrix = _matrix(weight, index, dtype)
                        product(grad_x.view(-1, width)[group], grad[group], matrix, adds=layer > 0)
                grad_weight = grad_bias = None
                if wanted[3 + 2 * layer]:
                    grad_weight, rows = allocate(weight.shape, weight.dtype), x.reshape(-1, width)
                    for index, group in enumerate(ctx.groups):
                        product(grad_weight.view(len(ctx.groups), -1, width)[index], grad[group].T, rows[group])
                if wanted[4 + 2 * layer]:
                    grad_bias = torch.stack([grad[group].sum(dim=0) for group in ctx.groups]).view(bias_shape)
                grads += grad_weight, grad_bias
        return grad_x, None, None, *grads


def _in_use(groups: list[slice]) -> list[tuple[int, slice]]:
    """Each group's rows and a few more, which the next overwrites: oneDNN compiles a product for every new shape."""
    used = ((index, group.start, group.stop) for index, group in enumerate(groups) if group.start < group.stop)
    return [(index, slice(start, stop + (start - stop) % 16)) for index, start, stop in used]


def _matrix(weight: Tensor, index: int, dtype: torch.dtype) -> Tensor:
    return convert(weight[index] if weight.ndim == 3 else weight, dtype)


class Dropout(torch.autograd.Function):
    """`residual + scale * dropout(x)`. The backward pass is the same dropout of the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, draw: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
        ctx.draw, ctx.dtype = draw, x.dtype
        seed, probability, scale = draw
        out, residual = allocate(x.shape, dtype), NOTHING[dtype] if residual is None else residual.contiguous()
        drop_and_add(x.contiguous(), residual, out, x.numel(), seed, dropout_rule(probability, scale))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wants_x, wants_residual = ctx.needs_input_grad[:2]
        return (
            Dropout.apply(grad, None, ctx.draw, ctx.dtype) if wants_x else None,
            grad if wants_residual else None,
            None,
            None,
        )
