"""How quantized weights are stored, with the PyTorch code that writes and reads them on any device.

fp8: `weight` is float8_e4m3fn [out, in], and `scales` is float32 [out]. A weight is its value times its row's scale.

int8, int6 and int4: a weight is (code - 2^(bits-1)) · scale, with an unsigned code and one scale to each group of 32
inputs. Outputs are padded to panels of 16 and inputs to whole groups. A panel keeps its 16 outputs side by side, so
that one vector load feeds 16 dot products:

    scales  float16 [panels, groups, 16]
    weight  int32   [panels, groups, bits, 16]     `bits` words hold the 32 codes of one output's group

Call four consecutive codes a quad. Byte j of a word, from the lowest, belongs to code j of a quad.

    int8    word i is quad i
    int4    word i has quad 2i in the low half of each byte, and quad 2i+1 in the high half
    int6    words 3i to 3i+2 have quads 4i to 4i+2 in their low six bits, and quad 4i+3 in their top two, lowest first
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel_inputs import Projection

FORMAT_VERSION = 1
BITS = {"int8": 8, "int6": 6, "int4": 4}
GROUP = 32
PANEL = 16
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
# Quantizing works on this many weights at a time, which bounds its memory and stays in the CPU's cache.
_CHUNK = 2**18


def empty_weight(
    out_features: int, in_features: int, format: str, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """The `weight` and the `scales` of a layer, unfilled."""
    if format == "fp8":
        weight = torch.empty(out_features, in_features, dtype=torch.float8_e4m3fn, device=device)
        return weight, torch.empty(out_features, dtype=torch.float32, device=device)
    panels, groups = -(-out_features // PANEL), -(-in_features // GROUP)
    weight = torch.empty(panels, groups, BITS[format], PANEL, dtype=torch.int32, device=device)
    return weight, torch.empty(panels, groups, PANEL, dtype=torch.float16, device=device)


def quantize_weight(
    dense: Tensor, format: str, adjust: Callable[[Tensor], Tensor] = Tensor.float
) -> tuple[Tensor, Tensor]:
    """The `weight` and the `scales` that hold an [out, in] matrix. `adjust` takes some of its rows to float32."""
    weight, scales = empty_weight(dense.shape[0], dense.shape[1], format, dense.device)
    panels = max(1, _CHUNK // (PANEL * dense.shape[1])) * (1 if dense.is_cpu else 64)
    step = panels * PANEL if format == "fp8" else panels
    for rows, *targets in zip(
        dense.detach().split(panels * PANEL), weight.split(step), scales.split(step), strict=True
    ):
        parts = _to_fp8(adjust(rows)) if format == "fp8" else _to_integers(adjust(rows), BITS[format])
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)
    if not scales.isfinite().all():
        raise ValueError(f"it holds NaN, Inf or a value too large for {format}")
    return weight, scales


def dequantize_weight(projection: Projection, in_features: int, dtype: torch.dtype) -> Tensor:
    """The [out, in] matrix that a quantized projection stands for."""
    weight, _, scales, format, out_features = projection
    assert scales is not None
    if format == "fp8":
        return (weight.float() * scales[:, None]).to(dtype)
    values = _from_integers(weight.movedim(3, 1).flatten(0, 1), scales.movedim(2, 1).flatten(0, 1))
    return values[:out_features, :in_features].to(dtype)


def dequantize_rows(projection: Projection, rows: Tensor, in_features: int) -> Tensor:
    """Some rows of an integer projection's matrix, as float32 [*rows.shape, in]: an embedding's lookup."""
    assert projection.scales is not None
    panel, place = rows // PANEL, rows % PANEL
    values = _from_integers(projection.weight[panel, :, :, place], projection.scales[panel, :, place])
    return values[..., :in_features]


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1).clamp(min=1e-30) / _FP8_MAX
    return (rows / scales[:, None]).clamp(-_FP8_MAX, _FP8_MAX), scales


def _to_integers(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    rows = F.pad(rows, (0, -rows.shape[1] % GROUP, 0, -rows.shape[0] % PANEL))
    groups = rows.reshape(-1, PANEL, rows.shape[1] // GROUP, GROUP).transpose(1, 2)
    half = 2 ** (bits - 1)
    scales = _best_scales(groups, half).half()
    codes = (_round(groups, scales.float(), half) + half).to(torch.uint8, memory_format=torch.contiguous_format)
    quads = codes.unflatten(-1, (-1, 4))
    if bits == 4:
        quads = quads[..., 0::2, :] | quads[..., 1::2, :] << 4
    elif bits == 6:
        a, b, c, d = quads.unflatten(-2, (2, 4)).unbind(-2)
        quads = torch.stack([a | d << 6, b | (d >> 2) << 6, c | (d >> 4) << 6], -2).flatten(-3, -2)
    return quads.flatten(-2).view(torch.int32).transpose(2, 3), scales.squeeze(-1)


def _round(groups: Tensor, scales: Tensor, half: int) -> Tensor:
    return (groups * scales.reciprocal().nan_to_num(0, 0, 0)).round_().clamp_(-half, half - 1)


def _best_scales(groups: Tensor, half: int) -> Tensor:
    """Each group's scale. The weight of largest magnitude goes to the negative end, which has one code more.

    Narrow formats try several places for it near that end, and keep the scale with the least squared error.
    """
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(-low > high, low, high)
    best, best_gain = extreme / -half, torch.zeros_like(extreme)
    for shift in () if half == 128 else (0, -1, -0.7, -0.35, 0.3, 0.6, 0.9):
        codes = _round(groups, extreme / -(half + shift), half)
        overlap = (codes * groups).sum(-1, keepdim=True)
        fitted = overlap / codes.square_().sum(-1, keepdim=True)
        better = fitted * overlap > best_gain
        best, best_gain = torch.where(better, fitted, best), torch.where(better, fitted * overlap, best_gain)
    return best


def _from_integers(words: Tensor, scales: Tensor) -> Tensor:
    """Words [..., groups, bits] and scales [..., groups] to float32 weights [..., 32 · groups]."""
    bits = words.shape[-1]
    quads = words.contiguous().view(torch.uint8).unflatten(-1, (bits, 4))
    if bits == 4:
        quads = torch.stack([quads & 15, quads >> 4], -2)
    elif bits == 6:
        a, b, c = quads.unflatten(-2, (2, 3)).unbind(-2)
        quads = torch.stack([a & 63, b & 63, c & 63, a >> 6 | (b >> 6) << 2 | (c >> 6) << 4], -2)
    codes = quads.reshape(*scales.shape, GROUP).float()
    return codes.sub_(2 ** (bits - 1)).mul_(scales.float()[..., None]).flatten(-2)
