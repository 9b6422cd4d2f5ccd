"""Cross-entropy and its gradient in one Triton kernel. `loss.cross_entropy_in_place` is the reference."""

import torch
from torch import Tensor

from .gpu_runtime import on, tl, triton


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    gain: tl.float32,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(targets + row)
    scored = (target >= 0) & (target < VOCAB)
    wanted = tl.load(logits + target, mask=scored, other=0.0).to(tl.float32)
    peak, total = -3e38, 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, mask=columns < WIDTH).to(tl.float32)
        values = tl.where(columns < VOCAB, values, float("-inf"))
        higher = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    normalizer = peak + tl.log(total)
    tl.store(losses + row, tl.where(scored, normalizer - wanted, 0.0))
    tl.debug_barrier()
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, mask=columns < WIDTH).to(tl.float32)
        grad = (tl.exp(values - normalizer) - tl.where(columns == target, 1.0, 0.0)) * gain
        tl.store(logits + columns, tl.where(scored & (columns < VOCAB), grad, 0.0), mask=columns < WIDTH)


def cross_entropy_in_place(logits: Tensor, targets: Tensor, vocab_size: int, gain: float) -> Tensor:
    losses = torch.empty(len(logits), dtype=torch.float32, device=logits.device)
    block = min(8192, triton.next_power_of_2(logits.shape[1]))
    with on(logits.device):
        _cross_entropy[(len(logits),)](
            logits, targets.contiguous(), losses, gain, vocab_size, logits.shape[1], block, num_warps=16
        )
    return losses.sum()
