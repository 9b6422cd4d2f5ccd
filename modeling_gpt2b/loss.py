"""The language-model loss. In training, the head and the loss run together on a few rows of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .gpu_support import has_triton
from .huge_pages import prefer_huge_pages
from .kernel_checks import chunked_loss, cross_entropy_kernel
from .layout import document_starts, real_tokens
from .lazy_logits import WITHOUT_LABELS, lazy_logits
from .ops import as_projection, compute_dtype, is_ordinary
from .training_ops import first_order_only

try:
    from .gpu_loss import cross_entropy_in_place as gpu_cross_entropy
except ImportError:
    gpu_cross_entropy = None  # type: ignore[assignment]
try:
    from .cpu_loss import cross_entropy_in_place as cpu_cross_entropy
    from .cpu_training import product as cpu_product
except ImportError:
    cpu_cross_entropy = cpu_product = None  # type: ignore[assignment]

IGNORED = -100
CHUNK_ROWS = {"cpu": 512, "cuda": 4096}
_CACHED_LOGITS = 2**19
# The gradient is formed before any loss scale is known. This power of two keeps it clear of float16's underflow.
_HEADROOM = 1024.0


def language_model_targets(
    hidden: Tensor,
    labels: Tensor | None,
    shift_labels: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    ignore_index: int,
) -> Tensor:
    """Each position's target. Of `labels`, none is predicted from padding or from the packed document before it."""
    name, given = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
    assert given is not None
    if given.shape != hidden.shape[:2]:
        raise ValueError(f"`{name}` has shape {tuple(given.shape)}, but the input has {tuple(hidden.shape[:2])}.")
    if given.is_floating_point():
        raise ValueError(f"`{name}` must be integers (token ids), but is {given.dtype}.")
    given = given.long().masked_fill(given == ignore_index, IGNORED)
    if shift_labels is not None:
        return given
    real, targets = real_tokens(attention_mask, given.shape[1]), given[:, 1:]
    if real is not None:
        targets = targets.masked_fill(~real[:, :-1].to(given.device), IGNORED)
    if position_ids is not None and (attention_mask is None or real is not None):
        targets = targets.masked_fill(document_starts(position_ids, real)[:, 1:].to(given.device), IGNORED)
    return F.pad(targets, (0, 1), value=IGNORED)


def per_target(summed: Tensor, targets: Tensor, total: Tensor | int | None) -> Tensor:
    """Divide by the number of targets: `total` in all the batches of an optimizer step, else those here. 0 for none."""
    count = (targets != IGNORED).sum() if total is None else total
    if isinstance(count, Tensor):
        return summed / torch.where(count > 0, count, 1).to(summed.device)
    return summed / (count or 1)


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    def score(rows: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(rows.to(torch.promote_types(rows.dtype, torch.float32)), wanted, reduction="sum")

    logits, targets = logits.flatten(0, -2), targets.flatten().to(logits.device)
    if logits.requires_grad or not (logits.is_cpu and is_ordinary(logits)) or len(logits) != len(targets):
        return score(logits, targets)
    # Evaluation takes the scored rows a few at a time, so that their float32 copies stay in the cache.
    pieces = (targets != IGNORED).nonzero()[:, 0].split(max(1, _CACHED_LOGITS // logits.shape[1]))
    return torch.stack([score(logits.index_select(0, rows), targets[rows]) for rows in pieces]).sum()


def has_chunked_loss(device: torch.device, dtype: torch.dtype) -> bool:
    fits = device.type in CHUNK_ROWS and dtype != (torch.float16 if device.type == "cpu" else torch.float64)
    return fits and chunked_loss.passes(device, _HeadAndLoss, dtype)


def fused_head_and_loss(head: nn.Module, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
    """The summed loss and lazy logits, or None where the head has to be called."""
    if not is_ordinary(hidden) or not torch.is_grad_enabled():
        return None
    projection, dtype = as_projection(head), compute_dtype(hidden)
    if projection is None or projection.format != "dense" or projection.bias is not None:
        return None
    if not has_chunked_loss(hidden.device, dtype):
        return None
    weight = projection.weight
    # Products run at full speed only on aligned sizes, which GPT-2's 50,257 is not.
    padded = _empty(weight, (len(weight) + -len(weight) % 128, weight.shape[1]), dtype)
    padded[: len(weight)], padded[len(weight) :] = weight.detach(), 0
    rows, targets = hidden.flatten(0, -2), targets.flatten().to(hidden.device)
    # Prompts and padding need no logits. A GPU would have to wait to learn how many rows are left.
    if hidden.is_cpu and 0 < len(scored := (targets != IGNORED).nonzero()[:, 0]) < len(rows):
        rows, targets = rows.index_select(0, scored), targets[scored]
    return _HeadAndLoss.apply(rows, weight, padded, targets), lazy_logits(hidden, weight, padded[: len(weight)])


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return prefer_huge_pages(like.new_empty(shape, dtype=dtype))


def _has_cpu_kernels(x: Tensor) -> bool:
    return x.is_cpu and cpu_product is not None and x.dtype != torch.float64


def cross_entropy_in_place(logits: Tensor, targets: Tensor, vocab_size: int, gain: float) -> Tensor:
    """Return the summed loss, and overwrite `logits` with `gain` times its gradient. Extra columns become zero."""
    scored, index = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    log_probs = logits[:, :vocab_size].log_softmax(dim=1, dtype=torch.promote_types(logits.dtype, torch.float32))
    loss = -torch.where(scored, log_probs.gather(1, index), 0).sum()
    grad = log_probs.exp_().scatter_add_(1, index, log_probs.new_full(index.shape, -1))
    logits[:, :vocab_size], logits[:, vocab_size:] = grad.mul_(scored * gain), 0
    return loss


def _choose_cross_entropy(x: Tensor) -> Callable[..., Tensor]:
    kernel = cpu_cross_entropy if _has_cpu_kernels(x) else gpu_cross_entropy if has_triton(x.device) else None
    return kernel if kernel and cross_entropy_kernel.passes(x.device, kernel, x.dtype) else cross_entropy_in_place


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total += left @ right` at the precision of `total`, which need not be initialized if `first`."""
    if _has_cpu_kernels(left):
        cpu_product(total, left, right, adds=not first)
    elif left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if first else 1, out=total)
    else:
        (total.copy_ if first else total.add_)(left @ right)


class _HeadAndLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk of logits is at hand, so none is computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, padded: Tensor, targets: Tensor) -> Tensor:
        wide = torch.promote_types(padded.dtype, torch.float32)
        loss = hidden.new_zeros((), dtype=wide)
        grad_hidden = _empty(hidden, hidden.shape, wide)
        step = CHUNK_ROWS[hidden.device.type]
        # One chunk is smaller than the weight's gradient. So it is kept, and that is formed once, already scaled.
        ctx.defers = ctx.needs_input_grad[1] and hidden.is_cpu and len(hidden) <= step
        grad_weight = _empty(padded, padded.shape, wide) if ctx.needs_input_grad[1] and not ctx.defers else None
        cross_entropy = _choose_cross_entropy(padded)
        room = _empty(hidden, (min(step, len(hidden)), len(padded)), padded.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), step):
                rows = slice(start, start + step)
                chunk = hidden[rows].to(padded.dtype)
                logits = room[: len(chunk)]
                _add_product(logits, chunk, padded.T, first=True)
                loss += cross_entropy(logits, targets[rows], len(weight), _HEADROOM)
                _add_product(grad_hidden[rows], logits, padded, first=True)
                if grad_weight is not None:
                    _add_product(grad_weight, logits.T, chunk, first=start == 0)
        ctx.save_for_backward(grad_hidden, grad_weight, *((room, hidden) if ctx.defers else ()))
        ctx.vocab_size, ctx.dtype = len(weight), weight.dtype
        return loss

    @staticmethod
    @first_order_only(WITHOUT_LABELS)
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scale, saved = grad / _HEADROOM, ctx.saved_tensors
        grad_hidden, grad_weight = (
            None if part is None else torch.mul(part, scale, out=_empty(part, part.shape, part.dtype))
            for part in saved[:2]
        )
        if ctx.defers:
            grad_logits, hidden = saved[2:]
            grad_weight = _empty(hidden, (grad_logits.shape[1], hidden.shape[1]), ctx.dtype)
            with torch.autocast("cpu", enabled=False):
                _add_product(grad_weight, grad_logits.T, (hidden * scale).to(grad_logits.dtype), first=True)
        return grad_hidden, None if grad_weight is None else grad_weight[: ctx.vocab_size], None, None
