"""The hooks that watch one forward and backward pass. A hooked module is never fused, so its output is the true one."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..moe import router_statistics
from .results import AttentionStatistics, LayerStatistics, ModuleStatistics, ratio
from .summaries import median_size, summarize, summarize_attention
from .weights import layer_of

SILENT = 1e-6  # an activation below this passes nothing on; GELU never reaches zero itself

# By name and not by class, so that adapters, quantized layers and the Hub's copy of the code are all seen alike.
_IN_A_BLOCK = r"\w+_layernorm|(self|cross)_attn(\.\w_(proj|norm))?|mlp(\.(\w+_proj|gate|(experts\.)?act_fn))?"
_WATCHED = re.compile(rf"(model\.)?(embed_tokens|dropout|norm|layers\.\d+(\.({_IN_A_BLOCK}))?)|lm_head|score")
_QUERIES_OR_KEYS = re.compile(r"\.([qk])_(proj|norm)$")


class _Tap(torch.autograd.Function):
    """Passes a tensor on and reports its gradient.

    Every tap depends on `anchor`. Asking for the anchor's gradient therefore runs each tap that the loss reaches, and
    computes no weight's gradient.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, report: Callable[[Tensor], None]) -> Tensor:
        ctx.report = report
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.report(gradient)
        return gradient, None, None


class Probe:
    """`real` and `real_sources` mark the tokens and the encoder's states that are not padding, as [batch, tokens]."""

    def __init__(self, model: Any, real: Tensor, real_sources: Tensor | None) -> None:
        self.model, self.real, self.real_sources = model, real, real_sources
        self.anchor = torch.zeros((), requires_grad=True)
        self.modules: dict[str, ModuleStatistics] = {}
        self._attention: dict[tuple[int | None, str], AttentionStatistics] = {}
        self._silent_units: dict[int | None, float] = {}
        self._expert_load: dict[int | None, list[float]] = {}
        self._heads: dict[str, Tensor] = {}  # the queries and keys of the attention that is running

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if _WATCHED.fullmatch(name) and not isinstance(module, nn.Identity):
                    if name == "dropout" and self.model.base_model is not self.model:  # a classifier's own
                        continue
                    hook = functools.partial(self._observe, name)
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def layers(self) -> list[LayerStatistics]:
        streams = [module for module in self.modules.values() if module.role == "residual"]
        entering = [next(module for name, module in self.modules.items() if name.endswith("dropout")), *streams]
        return [
            LayerStatistics(
                index=index,
                residual=stream,
                growth=ratio(stream.size, entering[index].size),
                attention=self._attention.get((index, "self_attn")),
                cross_attention=self._attention.get((index, "cross_attn")),
                silent_units=self._silent_units.get(index),
                expert_load=self._expert_load.get(index),
            )
            for index, stream in enumerate(streams)
        ]

    def _observe(self, name: str, module: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor | None:
        layer = layer_of(name)
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            if name.endswith("act_fn"):
                is_dense = output.ndim == 3  # the experts' rows are sorted by expert, and padding is among them
                units = (self._by_token(name, output) if is_dense else output).abs().amax(dim=0)
                self._silent_units[layer] = float((units < SILENT).float().mean())
                if not is_dense:
                    return None
            tokens = self._by_token(name, output)
            summary = summarize(tokens, histogram=True)
            statistics = ModuleStatistics(name, layer, summary, median_size(tokens, summary.largest))
            self.modules[name] = statistics
            if match := _QUERIES_OR_KEYS.search(name):
                self._heads[match[1]] = output.detach()
            elif name.endswith("_attn"):
                self._attention[layer, statistics.role] = self._attend(module, kwargs)
            elif name.endswith(".gate"):
                load = router_statistics([tokens], self.model.config.num_experts_per_tok).load
                self._expert_load[layer] = load[0].tolist()

        def report(gradient: Tensor) -> None:
            statistics.gradient = summarize(self._by_token(name, gradient))

        return _Tap.apply(output, self.anchor, report) if torch.is_grad_enabled() else None

    def _by_token(self, name: str, tensor: Tensor) -> Tensor:
        """[tokens, features], without the padding."""
        reads_encoder = re.search(r"cross_attn\.[kv]_", name)
        real = self.real_sources if reads_encoder else self.real
        tokens = tensor.flatten(2).flatten(0, 1) if tensor.ndim > 2 else tensor
        if real is None or len(tokens) != real.numel() or real.all():  # a sequence's score is one row for all tokens
            return tokens
        return tokens[real.flatten().to(tensor.device)]

    def _attend(self, attention: Any, inputs: dict[str, Any]) -> AttentionStatistics:
        heads = [self._heads.pop(name).flatten(2).unflatten(2, (-1, attention.head_dim)) for name in "qk"]
        query, key = (states.transpose(1, 2) for states in heads)
        if (rotation := inputs.get("rotation")) is not None:
            query, key = rotation.apply(query), rotation.apply(key)
        return summarize_attention(query, key, inputs["mask"], attention.scaling, self.real.to(query.device))
