"""What `diagnose` returns. Layers count from 0, as in the weights' names."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from .files import json_ready

FORMAT_VERSION = 1


@dataclass
class Histogram:
    """Equal bins from `low` to `high`."""

    low: float
    high: float
    counts: list[int]


@dataclass
class Summary:
    """`nan` and `inf` are counts. The other figures are of the finite values."""

    mean: float
    std: float
    largest: float  # magnitude
    zeros: float  # a share
    nan: int
    inf: int
    histogram: Histogram | None = None

    @property
    def is_finite(self) -> bool:
        return not (self.nan or self.inf)


@dataclass
class ModuleStatistics:
    name: str
    layer: int | None
    output: Summary
    size: float  # the median token's root mean square, which the few huge tokens of a trained model do not move
    gradient: Summary | None = None  # of the loss with respect to the output; None if none arrived

    @property
    def role(self) -> str:
        return role_of(self.name, self.layer)


@dataclass
class WeightStatistics:
    name: str
    layer: int | None
    values: Summary
    expected_std: float | None  # of the initialization scheme; None for biases, norms and adapters

    @property
    def role(self) -> str:
        return role_of(self.name, self.layer)

    @property
    def ratio(self) -> float | None:
        return self.expected_std and self.values.std / self.expected_std


@dataclass
class AttentionStatistics:
    entropy: list[float]  # for each head, the mean over its queries, in nats
    uniform_entropy: float  # what a head would have that attended evenly to every key that it may see
    largest_logit: float
    # The first row's first tokens, as [heads, queries, keys].
    maps: np.ndarray = field(repr=False, compare=False)

    @property
    def mean_entropy(self) -> float:
        return statistics.fmean(self.entropy)


@dataclass
class LayerStatistics:
    index: int
    residual: ModuleStatistics  # the stream that leaves the layer
    growth: float  # that stream's `size` over the `size` of the one that came in
    attention: AttentionStatistics | None
    cross_attention: AttentionStatistics | None
    silent_units: float | None  # the share of the MLP's units that no token activated
    expert_load: list[float] | None  # the share of tokens that chose each expert; the sum is `num_experts_per_tok`


@dataclass
class Finding:
    kind: str
    layer: int | None
    config_field: str | None
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass
class Diagnosis:
    findings: list[Finding]  # causes before their effects
    loss: float | None
    uniform_loss: float | None  # ln(vocabulary), for a language model
    token_count: int  # without padding
    no_gradients: str | None  # why there are none
    layers: list[LayerStatistics] = field(repr=False)
    modules: dict[str, ModuleStatistics] = field(repr=False)  # in the order in which they finished
    weights: dict[str, WeightStatistics] = field(repr=False)
    tokens: list[str] = field(repr=False)  # the labels of the attention maps

    @property
    def healthy(self) -> bool:
        return not self.findings

    @property
    def verdict(self) -> str:
        count = len(self.findings)
        return "Nothing flagged" if not count else "1 finding" if count == 1 else f"{count} findings"

    @property
    def measured(self) -> str:
        """A sentence or two on the loss, and on what was not measured."""
        text = f"{len(self.layers)} layers, {self.token_count:,} tokens."
        if self.loss is not None:
            text += f" The loss is {self.loss:.2f}"
            text += "." if self.uniform_loss is None else f", where ln(vocabulary) is {self.uniform_loss:.2f}."
        return text + (f" No gradients: {self.no_gradients}." if self.no_gradients else "")

    def __str__(self) -> str:
        return "\n".join([f"{self.verdict}. {self.measured}", *(f"- {finding}" for finding in self.findings)])

    def findings_since(self, earlier: "Diagnosis | None") -> list[Finding]:
        known = {(finding.kind, finding.layer) for finding in earlier.findings} if earlier else set()
        return [finding for finding in self.findings if (finding.kind, finding.layer) not in known]

    def scalars(self) -> dict[str, float]:
        """The figures under flat names, for a dashboard: the statistic first, then the layer or the module."""
        found: dict[str, Any] = {"findings": len(self.findings), "loss": self.loss}
        for name, module in self.modules.items():
            found[f"output_zeros/{name}"] = module.output.zeros
            for kind, summary in {"output": module.output, "gradient": module.gradient}.items():
                if summary is not None:
                    figures = {"mean": summary.mean, "std": summary.std, "largest": summary.largest}
                    figures["non_finite"] = summary.nan + summary.inf
                    found |= {f"{kind}_{figure}/{name}": value for figure, value in figures.items()}
        found |= {f"weight_ratio/{name}": weight.ratio for name, weight in self.weights.items()}
        for layer in self.layers:
            figures = {"residual_size": layer.residual.size, "residual_growth": layer.growth}
            if layer.attention is not None:
                figures["attention_entropy"] = layer.attention.mean_entropy
                figures["largest_attention_logit"] = layer.attention.largest_logit
            found[f"silent_units/layer_{layer.index}"] = layer.silent_units
            found |= {f"{figure}/layer_{layer.index}": value for figure, value in figures.items()}
            for expert, load in enumerate(layer.expert_load or ()):
                found[f"expert_load/layer_{layer.index}.expert_{expert}"] = load
        return {name: value for name, value in found.items() if value is not None and math.isfinite(value)}

    def to_dict(self) -> dict[str, Any]:
        """Everything but the attention maps, ready for JSON. A figure that is not finite becomes None."""
        fields = asdict(self, dict_factory=lambda items: {name: value for name, value in items if name != "maps"})
        return json_ready({"diagnosis_format": FORMAT_VERSION, "healthy": self.healthy, **fields})


def role_of(name: str, layer: int | None) -> str:
    """A name within its layer, which its peers in the other layers share."""
    return name if layer is None else name.partition(f"layers.{layer}")[2].removeprefix(".") or "residual"


def ratio(above: float, below: float) -> float:
    return above / below if below else math.inf if above else math.nan
