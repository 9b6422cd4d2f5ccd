"""The recipe's decay groups, Muon beside AdamW, and an AdamW that fits in little memory."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..gpu_support import can_compile
from ..self_check import SelfCheck, assert_near, sample

try:
    from .cpu_kernels import adamw_8bit
except ImportError:
    adamw_8bit = None  # type: ignore[assignment]

RMS_OFFSET = (127 - 28) << 3  # code 0 is 2^-28, and code 255 is 15
CHUNK = 1 << 18  # the reference's temporaries stay in the CPU's cache


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that may be sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def is_split(weight: Tensor) -> bool:
    """Whether tensor parallelism has laid `weight` out."""
    return hasattr(weight, "device_mesh") and "tp" in weight.device_mesh.mesh_dim_names


def decayed_names(model: nn.Module) -> list[str]:
    """The matrices, without the embeddings and a head that is tied to one."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return [
        name
        for name, weight in model.named_parameters()
        if weight.ndim >= 2 and id(weight) not in tables and not name.endswith("bias")
    ]


def parameter_groups(model: nn.Module, weight_decay: float, muon: bool = False) -> list[dict[str, Any]]:
    """The same groups on any layout, some perhaps empty, so that a checkpoint's schedule fits them all.

    A fused step cannot mix tensor-parallel weights with others, so those have groups of their own.
    """
    groups: dict[tuple[str, bool], dict[str, Any]] = {
        (kind, split): {"params": [], "weight_decay": 0.0 if kind == "plain" else weight_decay, "kind": kind}
        for kind in ("decayed", "plain", "muon")
        for split in (False, True)
    }
    decayed = set(decayed_names(model))
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            kind = "decayed" if name in decayed else "plain"
            if muon and name in decayed and weight.ndim == 2 and ".layers." in name:
                kind = "muon"
            groups[kind, is_split(weight)]["params"].append(weight)
    return list(groups.values())


class MuonWithAdamW(torch.optim.Optimizer):
    """torch's Muon for the blocks' matrices and its AdamW for the rest. Muon is scaled to take AdamW's rate."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, **adamw_options: Any) -> None:
        self._muon = torch.optim.Muon([g for g in groups if g["kind"] == "muon"], lr, adjust_lr_fn="match_rms_adamw")
        self._adamw = torch.optim.AdamW([g for g in groups if g["kind"] != "muon"], lr, **adamw_options)
        super().__init__(groups, {"lr": lr})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for inner in (self._muon, self._adamw):  # loading a state replaces both the groups and the state
            inner.param_groups = [g for g in self.param_groups if (g["kind"] == "muon") == (inner is self._muon)]
            inner.state = self.state
            inner.step()


class Step(NamedTuple):
    beta1: float
    beta2: float
    shrink: float  # what decay leaves of a weight
    rate: float  # with both bias corrections
    eps: float
    ratio_unit: float


class CompactAdamW(torch.optim.Optimizer):
    """AdamW with stochastic rounding of bf16 weights and, with `bits=8`, two bytes of state per weight.

    One byte is the gradient's running RMS, as an unsigned float with 5 bits of exponent. The other is the running
    mean as a multiple of that RMS, which the betas bound. Both are rounded stochastically. Neither needs a scale
    shared with its neighbours, so the state can be sharded, and resharded, exactly as the weights are.

    The noise is a hash of the step and the position: replicas stay equal, and a resumed run repeats it.
    """

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float, bits: int = 8) -> None:
        if bits == 8 and not betas[0] ** 2 < betas[1] < 1:
            raise ValueError(f"8-bit state needs beta1² < beta2 < 1, not {betas}. Use optimizer_bits=32.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self.dtypes = (torch.int8, torch.uint8) if bits == 8 else (torch.float32, torch.float32)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for number, weight in enumerate(group["params"]):
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    mean, spread = (torch.zeros_like(weight, dtype=dtype) for dtype in self.dtypes)
                    state.update(step=0, mean=mean, spread=spread)
                state["step"] += 1
                tensors = (weight, weight.grad.contiguous(), state["mean"], state["spread"])
                seed = hash((state["step"], number)) & 0xFFFFFFFF  # the hash of integers is the same in every process
                _update([local(tensor).view(-1) for tensor in tensors], _step(group, state["step"]), seed)


def _step(group: dict[str, Any], count: int) -> Step:
    beta1, beta2 = map(float, group["betas"])
    correction = math.sqrt(1 - beta2**count)
    # By Cauchy-Schwarz, |mean| / RMS never passes this bound; the margin covers the RMS's rounding.
    bound = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2)) if beta1**2 < beta2 else 1
    rate = group["lr"] * correction / (1 - beta1**count)
    return Step(beta1, beta2, 1.0 - group["lr"] * group["weight_decay"], rate, group["eps"] * correction, bound / 110)


def _update(tensors: list[Tensor], step: Step, seed: int) -> None:
    weight, count = tensors[0], len(tensors[0])
    has_kernel = weight.is_cpu and tensors[2].dtype == torch.int8 and adamw_8bit is not None
    if can_compile(weight.device):
        numbers = torch.tensor(step).to(weight.device, non_blocking=True)  # floats would each be compiled in
        compiled(adamw_reference)(*tensors, numbers, torch.tensor(seed).to(weight.device, non_blocking=True))
    elif has_kernel and _optimizer_kernel.passes(weight.device, weight.dtype):
        _update_with_kernel(tensors, step, seed)
    else:
        size = CHUNK if weight.is_cpu else 64 * CHUNK
        for start in range(0, count, size):
            adamw_reference(*(tensor[start : start + size] for tensor in tensors), step, seed + start)  # type: ignore[call-arg]


def _update_with_kernel(tensors: list[Tensor], step: Step, seed: int) -> None:
    adamw_8bit(*tensors, len(tensors[0]), *step, seed, RMS_OFFSET, tensors[0].dtype == torch.bfloat16)
    torch.autograd.graph.increment_version(tensors[0])


@SelfCheck
def _optimizer_kernel(device: torch.device, dtype: torch.dtype) -> None:
    ours = [sample(device, dtype, 500, seed=seed) for seed in range(2)]
    ours += [torch.zeros(500, dtype=state) for state in (torch.int8, torch.uint8)]
    theirs = [tensor.clone() for tensor in ours]
    for count in (1, 2):
        step = _step({"betas": (0.9, 0.95), "lr": 1.0, "weight_decay": 0.1, "eps": 1e-8}, count)
        _update_with_kernel(ours, step, count)
        adamw_reference(*theirs, step, count)  # type: ignore[call-arg]
    assert_near(ours[0], theirs[0], torch.int8)


def adamw_reference(weight: Tensor, grad: Tensor, mean: Tensor, spread: Tensor, step: Any, seed: Any) -> None:
    beta1, beta2, shrink, rate, eps, ratio_unit = step
    noise = (torch.arange(len(weight), device=weight.device) + seed) & 0xFFFFFFFF
    for multiplier in (0x7FEB352D, 0x31848BAB):
        noise = ((noise ^ (noise >> 15)) * multiplier) & 0xFFFFFFFF
    noise = (noise ^ (noise >> 15)).int()

    def decode(code: Tensor) -> Tensor:
        return ((code.int() + RMS_OFFSET) << 20).view(torch.float32)

    is_8bit = mean.dtype == torch.int8
    rms = decode(spread) if is_8bit else spread
    new_mean = beta1 * (mean * ratio_unit * rms if is_8bit else mean) + (1 - beta1) * grad.float()
    rms = (beta2 * rms.square() + (1 - beta2) * grad.float().square()).sqrt()
    new_weight = weight.float() * shrink - rate * new_mean / (rms + eps)
    if weight.dtype == torch.bfloat16:  # random low bits, then truncation
        new_weight = ((new_weight.view(torch.int32) + (noise & 0xFFFF)) & ~0xFFFF).view(torch.float32)
    if is_8bit:
        rms = (((rms.view(torch.int32) + ((noise >> 4) & 0xFFFFF)) >> 20) - RMS_OFFSET).clamp(0, 255)
        dither = (((noise >> 24) & 0xFF) + 0.5) / 256
        new_mean = (new_mean / (decode(rms) * ratio_unit) + dither).floor().clamp(-127, 127)
    weight.copy_(new_weight)
    mean.copy_(new_mean)
    spread.copy_(rms)


@functools.cache
def compiled(reference: Callable[..., Any]) -> Callable[..., Any]:
    """On a GPU, a reference becomes the kernel."""
    return torch.compile(reference, dynamic=True)
