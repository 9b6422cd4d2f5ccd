"""Each operation here picks a kernel or calls the module. No other file reads a linear layer's `.weight`.

Reading a weight would bypass LoRA, hooks, offload and tensor parallelism, so a kernel gets only modules that are
plain and unhooked. A kernel may still decline by returning None. The plain route is every kernel's reference.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from .checks import can_read, is_recording
from .gpu_support import has_triton
from .kernel_checks import expert_matmul, inference_matmul
from .kernel_inputs import FLOAT_DTYPES, Norm, Projection
from .norms import RMSNorm
from .training_ops import drop_with_grad, grouped_linear_with_grad, project_with_grad

try:
    from .gpu_linear import project as gpu_project
except ImportError:
    gpu_project = None  # type: ignore[assignment]
try:
    from .cpu_experts import mix_experts as cpu_mix_experts
    from .cpu_linear import normalize as cpu_normalize
    from .cpu_linear import project as cpu_project
except ImportError:
    cpu_mix_experts = cpu_normalize = cpu_project = None  # type: ignore[assignment]

_ACTIVATION_NAMES: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu"}


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling `module` does no more than run its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_ordinary(x: Tensor) -> bool:
    """Whether `x` is real memory that a kernel can use without a compiler, tracer or mode missing it."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or torch.jit.is_tracing():
        return False
    return is_recording() or not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def is_inference(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and is_ordinary(x) and not torch._C._is_any_autocast_enabled()


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which products with `x` are taken."""
    device = x.device.type
    autocasts = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocasts else x.dtype


def as_projection(linear: Any) -> Projection | None:
    """The tensors of a plain linear layer, or None where the module has to be called."""
    if not is_unhooked(linear):
        return None
    if type(linear) is nn.Linear and type(linear.weight) is nn.Parameter:
        return Projection(linear.weight, linear.bias)
    # A quantized layer. Its class may come from another copy of this code, and has no kernel with a backward pass.
    return linear.projection() if hasattr(type(linear), "projection") and is_inference(linear.weight.data) else None


def as_norm(norm: nn.Module) -> Norm | None:
    if not is_unhooked(norm) or type(getattr(norm, "weight", None)) is not nn.Parameter:
        return None
    if type(norm) is nn.LayerNorm:
        return Norm(norm.weight, norm.bias, norm.eps, centered=True)
    return Norm(norm.weight, None, norm.eps or 0.0, centered=False) if type(norm) is RMSNorm else None


def as_activation(activation: nn.Module) -> str | None:
    if not is_unhooked(activation):
        return None
    if type(activation) is nn.GELU:
        return "gelu" if activation.approximate == "none" else "gelu_tanh"
    return _ACTIVATION_NAMES.get(type(activation))


def project(
    x: Tensor,
    *linears: nn.Module,
    norm: nn.Module | None = None,
    activation: nn.Module | None = None,
    residual: Tensor | None = None,
) -> Sequence[Tensor]:
    """Apply each of `linears` to `norm(x)`.

    With `activation` there is one output: the first product activated, times the second if there is one.
    `residual` is added to a single output.
    """
    if is_ordinary(x) and (fused := _project_with_kernel(x, linears, norm, activation, residual)) is not None:
        return fused
    if activation is not None and is_inference(x):  # A kernel that lacks the activation can still do the products.
        outputs = project(x, *linears, norm=norm)
    else:
        x = x if norm is None else norm(x)
        outputs = [linear(x) for linear in linears]
    if activation is not None:
        outputs = [activation(outputs[0]) * outputs[1] if len(outputs) == 2 else activation(outputs[0])]
    return outputs if residual is None else [residual + outputs[0]]


def _project_with_kernel(
    x: Tensor,
    linears: Sequence[nn.Module],
    norm: nn.Module | None,
    activation: nn.Module | None,
    residual: Tensor | None,
) -> Sequence[Tensor] | None:
    if (infers := is_inference(x)) and device_kernel(x) is None:
        return None
    kernel = project_tensors if infers else project_with_grad
    projections = [projection for linear in linears if (projection := as_projection(linear)) is not None]
    if len(projections) < len(linears):
        return None
    plain_norm = None if norm is None else as_norm(norm)
    name = None if activation is None else as_activation(activation)
    if (norm is not None and plain_norm is None) or (activation is not None and name is None):
        return None
    return kernel(x, projections, plain_norm, name, residual)


def project_tensors(
    x: Tensor,
    projections: Sequence[Projection],
    norm: Norm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Sequence[Tensor] | None:
    """`project` by this device's inference kernel, also for a module that holds its weights in a form of its own."""
    kernel = _inference_kernel(x, {projection.format for projection in projections}, norm, activation)
    return None if kernel is None else kernel(x, projections, norm, activation, residual)


def device_kernel(x: Tensor) -> Callable[..., Sequence[Tensor] | None] | None:
    return cpu_project if x.is_cpu else gpu_project if has_triton(x.device) else None


def _inference_kernel(
    x: Tensor, formats: Iterable[str], norm: Norm | None, activation: str | None
) -> Callable[..., Sequence[Tensor] | None] | None:
    device, kernel = x.device, device_kernel(x)
    if kernel is None or x.dtype not in FLOAT_DTYPES or not x.numel():
        return None
    # Kernels choose their tiles by the power of two that holds the rows.
    rows = min(1 << (x.numel() // x.shape[-1] - 1).bit_length(), 128)
    steps = rows, None if norm is None else norm.centered, activation
    return kernel if all(inference_matmul.passes(device, kernel, x.dtype, each, *steps) for each in formats) else None


def normalize(norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)`. Its kernel is a part of the matmul's, and is checked with that."""
    plain = as_norm(norm) if x.is_cpu and is_inference(x) else None
    output = cpu_normalize(x, plain) if plain and _inference_kernel(x, ["dense"], plain, None) else None
    return norm(x) if output is None else output


def drop(dropout: Any, x: Tensor, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """`residual + scale * dropout(x)`."""
    plain = dropout.training and type(dropout) is nn.Dropout and is_unhooked(dropout) and is_ordinary(x)
    if plain and (dropped := drop_with_grad(x, dropout.p, residual, scale)) is not None:
        return dropped
    if dropout.training or not is_unhooked(dropout):
        x = dropout(x)
    if residual is None:
        return x if scale == 1 else x * scale
    return torch.add(residual, x, alpha=scale)


def mix_experts(
    x: Tensor, chosen: Tensor, shares: Tensor, widening: Projection, down: Projection, activation: nn.Module
) -> Tensor | None:
    """All of the experts' work for a few tokens, where a kernel can do it."""
    plain = cpu_mix_experts is not None and x.is_cpu and is_inference(x) and type(down.weight) is nn.Parameter
    name = as_activation(activation) if plain and x.dtype in FLOAT_DTYPES else None
    if name is None or not expert_matmul.passes(x.device, cpu_mix_experts, x.dtype, name):
        return None
    return cpu_mix_experts(x, chosen, shares, widening, down, name)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    outputs = project_tensors(x, [Projection(weight, None)]) if is_inference(x) and is_ordinary(weight) else None
    return F.linear(x, weight) if outputs is None else outputs[0]


def grouped_linear(x: Tensor, groups: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
    """Row i of `x` through the linear layer `groups[i]` of a stack. `groups` is sorted."""
    dtype = compute_dtype(x)
    ends = (groups <= torch.arange(len(weights), device=x.device)[:, None]).sum(dim=1, dtype=torch.int32)
    plain = is_ordinary(x) and type(weights) is nn.Parameter
    if plain and (output := grouped_linear_with_grad(x, ends, weights, biases)) is not None:
        return output
    if has_grouped_product(weights, dtype):
        output = F.grouped_mm(x.to(dtype), weights.to(dtype).mT, offs=ends)
    elif can_read(x):
        parts = zip(x.tensor_split(ends[:-1].tolist()), weights.unbind(), strict=True)
        output = torch.cat([_linear(rows, weight) for rows, weight in parts if len(rows)])
    else:
        # A graph cannot depend on how many rows each group has.
        output = torch.stack([F.linear(x, weight) for weight in weights.unbind()])
        output = output[groups, torch.arange(x.shape[0], device=x.device)]
    return output if biases is None else output + F.embedding(groups, biases).to(dtype)


def has_grouped_product(weights: Tensor, dtype: torch.dtype) -> bool:
    """Whether PyTorch has a grouped kernel for these that does not wait for the GPU."""
    fits = weights.is_cuda and dtype == torch.bfloat16 and weights.shape[1] % 8 == weights.shape[2] % 8 == 0
    return fits and torch.cuda.get_device_capability(weights.device)[0] in (9, 10)
