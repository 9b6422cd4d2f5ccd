"""The modules that take the place of linear layers and embeddings in a quantized model.

Their parameters are integers, whatever the bits mean, so that no cast of the model's dtype can round them.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import can_read
from .kernel_inputs import FLOAT_DTYPES, Projection
from .ops import compute_dtype, device_kernel, is_inference, project_tensors
from .quantization_fallback import MAX_ROWS, repack
from .quantization_formats import dequantize_rows, dequantize_weight, empty_weight, quantize_weight

# Not on the modules, where it would be copied and pickled.
_repacked: "weakref.WeakKeyDictionary[nn.Module, tuple[Any, ...]]" = weakref.WeakKeyDictionary()


def _as_stored(weight: Tensor, scales: Tensor) -> dict[str, Tensor]:
    if weight.dtype == torch.float8_e4m3fn:
        # The extra dimension makes code that adds to a dense weight, as a LoRA merge does, fail and not corrupt it.
        return {"weight": weight.view(torch.uint8)[..., None], "scales": scales.view(torch.int32)}
    return {"weight": weight, "scales": scales.view(torch.int16)}


class _Product(torch.autograd.Function):
    """The reference. Backward dequantizes again, so that training an adapter never holds all the weights dense."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection) -> Tensor:
        ctx.projection, ctx.width = projection, x.shape[-1]
        return F.linear(x, dequantize_weight(projection, ctx.width, x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ dequantize_weight(ctx.projection, ctx.width, gradient.dtype), None


class QuantizedMatrix(nn.Module):
    """An [out_features, in_features] matrix in one of the stored formats."""

    weight: Tensor
    scales: Tensor
    bias: Any
    format: str
    out_features: int
    in_features: int

    def _allocate(self, dense: nn.Linear | nn.Embedding, format: str) -> None:
        nn.Module.__init__(self)
        self.format, (self.out_features, self.in_features) = format, dense.weight.shape
        self.hold(_as_stored(*empty_weight(self.out_features, self.in_features, format, torch.device("meta"))))
        self.register_parameter("bias", getattr(dense, "bias", None))
        self.train(dense.training)

    @staticmethod
    def quantize(dense: Tensor, format: str) -> dict[str, Tensor]:
        """The parameters that hold `dense`, by name."""
        return _as_stored(*quantize_weight(dense, format))

    def hold(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            setattr(self, name, tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return dequantize_weight(self._tensors(), self.in_features, dtype)

    def _tensors(self) -> Projection:
        if self.format == "fp8":
            weight, scales = self.weight.view(torch.float8_e4m3fn)[..., 0], self.scales.view(torch.float32)
        else:
            weight, scales = self.weight, self.scales.view(torch.float16)
        return Projection(weight, self.bias, scales, self.format, self.out_features)

    def _multiply(self, x: Tensor) -> Tensor:
        infers = is_inference(x)
        if infers and device_kernel(x) and (outputs := project_tensors(x, [self._tensors()])) is not None:
            return outputs[0]
        # A replayed step must not point into a copy that may be replaced.
        decodes = infers and can_read(x) and 0 < x.numel() <= MAX_ROWS * self.in_features
        if decodes and x.shape[-1] == self.in_features and (multiply := self._repacked(x)) is not None:
            output = multiply(x)
        else:
            output = _Product.apply(x.to(compute_dtype(x)), self._tensors()._replace(bias=None))
        return output if (bias := self.bias) is None else output + bias.to(output.dtype)

    def _repacked(self, x: Tensor) -> Callable[[Tensor], Tensor] | None:
        """The fallback's copy of the weights, made again once they have changed."""
        sources = self.weight, self.scales
        # Tensors made in inference mode do not count their changes.
        state = x.dtype, x.device, [(part.data_ptr(), part.is_inference() or part._version) for part in sources]
        if (held := _repacked.get(self)) is None or held[0] != state:
            if x.dtype not in FLOAT_DTYPES or x.device != sources[0].device or hasattr(self, "_hf_hook"):  # offloaded
                return None
            with torch.inference_mode(False):
                multiply = repack(self._tensors(), self.in_features, x.dtype)
            # Holding the sources keeps their addresses from being used again.
            held = _repacked[self] = state, multiply, [part.detach() for part in sources]
        return held[1]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        _repacked.pop(self, None)  # It would stay behind on the old device.
        return super()._apply(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.out_features} × {self.in_features}, {self.format}"


class QuantizedLinear(QuantizedMatrix, nn.Linear):
    """A linear layer. It is an `nn.Linear` so that PEFT puts adapters around it."""

    def __init__(self, dense: nn.Linear | nn.Embedding, format: str) -> None:
        self._allocate(dense, format)

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize()` on a layer that has this name, wherever it needs the dense weight, as for DoRA."""
        return self.weight

    def __getattr__(self, name: str) -> Any:
        # PEFT's `merge` adds to the packed weight and fails on its shape. It offers no hook, so this reads the stack.
        if name == "weight" and not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_name == "merge":
            raise ValueError(
                "An adapter cannot be merged into quantized weights. Load the base again, call its "
                "`dequantize().float()`, and put the adapter on that."
            )
        return super().__getattr__(name)

    def projection(self) -> Projection:
        return self._tensors()

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x)


class QuantizedVocabulary(QuantizedMatrix):
    """A matrix with a row for each token, whose columns are standardized before it is quantized.

    GPT-2's head meets its largest activations, 400 times the usual size, with columns that are almost constant.
    Rounded as they are, those cost 5% of perplexity even at 8 bits.
    """

    columns: Tensor  # float32 bits [2, in_features]: each column's mean, and its deviation

    def __init__(self, dense: nn.Linear | nn.Embedding, format: str) -> None:
        self._allocate(dense, format)
        self.hold({"columns": torch.empty(2, self.in_features, dtype=torch.int32, device="meta")})

    @staticmethod
    def quantize(dense: Tensor, format: str) -> dict[str, Tensor]:
        parts = dense.detach().split(1024)
        mean = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(dense)
        variance = torch.stack([(part - mean).square_().sum(0) for part in parts]).sum(0) / len(dense)
        columns = torch.stack([mean, variance.sqrt().clamp(min=1e-12)])
        stored = _as_stored(*quantize_weight(dense, format, lambda rows: (rows - columns[0]) / columns[1]))
        return stored | {"columns": columns.view(torch.int32)}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._restore(super().dequantize(torch.float32)).to(dtype)

    def _restore(self, rows: Tensor) -> Tensor:
        mean, deviation = self.columns.view(torch.float32)
        return torch.addcmul(mean, rows, deviation)


class QuantizedEmbedding(QuantizedVocabulary):
    like: Tensor  # empty; it follows the model's dtype

    def __init__(self, dense: nn.Linear | nn.Embedding, format: str) -> None:
        super().__init__(dense, format)
        self.num_embeddings, self.embedding_dim = self.out_features, self.in_features
        self.register_buffer("like", dense.weight.new_empty(0), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self._restore(dequantize_rows(self._tensors(), ids, self.in_features)).to(self.like.dtype)


class QuantizedHead(QuantizedVocabulary):
    def forward(self, x: Tensor) -> Tensor:
        mean, deviation = self.columns.view(torch.float32)
        shared = (x * mean).sum(-1, keepdim=True)
        return self._multiply((x * deviation).to(x.dtype)) + shared.to(compute_dtype(x))
