"""The pictures of a diagnosis. Each function returns a matplotlib figure."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure

from .figures import grid, line_style, literal
from .results import Diagnosis, LayerStatistics, ModuleStatistics

Diagnoses = Diagnosis | Mapping[str, Diagnosis]
Measure = Callable[[Diagnosis, LayerStatistics], float | None]

ATTENTION_COLORS = "Blues"
ATTENTION_SCALE = PowerNorm(0.5, 0, 1)  # the root, or all but the strongest key would be white
_LONGEST_TOKEN = 12


def _of_module(role: str, read: Callable[[ModuleStatistics], float | None]) -> Measure:
    def measure(diagnosis: Diagnosis, layer: LayerStatistics) -> float | None:
        module = diagnosis.modules.get(f"{layer.residual.name}.{role}")
        return module and read(module)  # type: ignore[return-value]

    return measure


def _weight_ratio(diagnosis: Diagnosis, layer: LayerStatistics) -> float | None:
    ratios = [weight.ratio for weight in diagnosis.weights.values() if weight.layer == layer.index and weight.ratio]
    return max(ratios, key=lambda ratio: abs(math.log(ratio)), default=None)


# Each panel's title, whether its scale is logarithmic, and its figure for one layer.
PANELS: dict[str, tuple[str, bool, Measure]] = {
    "residual": ("Residual stream: size", True, lambda _, layer: layer.residual.size),
    "attention": ("Attention output: deviation", True, _of_module("self_attn", lambda module: module.output.std)),
    "mlp": ("MLP output: deviation", True, _of_module("mlp", lambda module: module.output.std)),
    "largest": ("Residual stream: largest value", True, lambda _, layer: layer.residual.output.largest),
    "gradient": (
        "Gradient of the stream: deviation",
        True,
        lambda _, layer: getattr(layer.residual.gradient, "std", None),
    ),
    "weights": ("Weights ÷ scheme: furthest matrix", True, _weight_ratio),
    "entropy": ("Attention entropy, nats", False, lambda _, layer: getattr(layer.attention, "mean_entropy", None)),
    "logit": ("Largest attention logit", True, lambda _, layer: getattr(layer.attention, "largest_logit", None)),
    "silent": ("Share of silent MLP units", False, lambda _, layer: layer.silent_units),
}


def plot_depth(diagnoses: Diagnoses, panels: Sequence[str] = tuple(PANELS)) -> Figure:
    """Activations, gradients, weights and attention by layer, with a line for each model. Flagged layers are shaded."""
    if not panels or set(panels) - PANELS.keys():
        raise ValueError(f"`panels` is {list(panels)}. Choose from {', '.join(PANELS)}.")
    named = by_name(diagnoses)
    figure, axes = grid(len(panels), columns=3, legend=list(named))
    flagged = {finding.layer for diagnosis in named.values() for finding in diagnosis.findings}
    for axis, (title, logarithmic, measure) in zip(axes, map(PANELS.__getitem__, panels), strict=True):
        drawn = []
        for number, diagnosis in enumerate(named.values()):
            values = np.array([measure(diagnosis, layer) for layer in diagnosis.layers], dtype=float)
            values[~np.isfinite(values) | (logarithmic & (values <= 0))] = np.nan
            axis.plot(values, **line_style(number))
            drawn += list(values[np.isfinite(values)])
        for layer in flagged - {None}:
            axis.axvspan(layer - 0.4, layer + 0.4, color="#d1242f", alpha=0.12, linewidth=0)  # type: ignore[operator]
        axis.set(title=title, xlabel="Layer", xlim=(-0.5, max(len(each.layers) for each in named.values()) - 0.5))
        axis.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        if not drawn:
            axis.set_yticks([])
            axis.text(0.5, 0.5, "not measured", ha="center", color="gray", transform=axis.transAxes)
        elif logarithmic:
            _log_scale(axis, min(drawn), max(drawn))
        else:
            axis.set_ylim(0, 1.05 * max(*drawn, 1))
    return figure


def _log_scale(axis: Axes, low: float, high: float) -> None:
    """At least a factor of 4 in view, so that a level line looks level."""
    margin = max(math.sqrt(4 * low / high), (high / low) ** 0.05)
    axis.set(yscale="log", ylim=(low / margin, high * margin))
    axis.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
    axis.yaxis.set_major_formatter("{x:g}")
    axis.yaxis.set_minor_locator(ticker.NullLocator())


def plot_histograms(diagnosis: Diagnosis) -> Figure:
    """A panel for each kind of module, with a line for each layer: the share of its outputs in each bin."""
    by_role = defaultdict(list)
    for module in diagnosis.modules.values():
        if module.output.histogram is not None:
            by_role[module.role].append((module.layer, module.output.histogram))
    figure, axes = grid(len(by_role), columns=5, scale=0.62)
    colors = ScalarMappable(Normalize(0, max(len(diagnosis.layers) - 1, 1)), colormaps["viridis"])
    for axis, (role, histograms) in zip(axes, by_role.items(), strict=True):
        for layer, histogram in histograms:
            counts = np.array(histogram.counts, dtype=float)
            edges = np.linspace(histogram.low, histogram.high, len(counts) + 1)
            color = "black" if layer is None else colors.to_rgba(np.array(layer))
            axis.stairs(counts / counts.sum(), edges, color=color, linewidth=0.8)
        axis.set_title(literal(role), fontsize=9)
        axis.set(yscale="log", ylim=(1e-6, 1.5), yticks=[1e-6, 1e-4, 1e-2, 1])
        axis.minorticks_off()
        axis.tick_params(labelsize=7)
        axis.locator_params(axis="x", nbins=4)
    if axes:
        figure.colorbar(colors, ax=axes, label="Layer", aspect=45, pad=0.01, ticks=ticker.MaxNLocator(integer=True))
    return figure


def plot_attention(diagnosis: Diagnosis, layer: int, heads: Iterable[int] | None = None) -> Figure:
    """A heat map for each head of a layer. A row is a query, and shows how it spreads its attention over the keys."""
    count = len(diagnosis.layers)
    if layer not in range(-count, count) or (attention := diagnosis.layers[layer].attention) is None:
        raise ValueError(f"There is no attention for layer {layer}. The layers are 0 to {count - 1}.")
    heads = list(range(len(attention.maps)) if heads is None else heads)
    if not heads or set(heads) - set(range(len(attention.maps))):
        raise ValueError(f"`heads` is {heads}, but the heads are 0 to {len(attention.maps) - 1}.")
    figure, axes = grid(len(heads), columns=4, square=True)
    labels = [literal(token_label(token)) for token in diagnosis.tokens]
    for axis, head in zip(axes, heads, strict=True):
        image = axis.imshow(attention.maps[head], cmap=ATTENTION_COLORS, norm=ATTENTION_SCALE)
        axis.set_xticks(range(len(labels)), labels, rotation=90, fontsize=7)
        axis.set_yticks(range(len(labels)), labels, fontsize=7)
        axis.set_title(f"Layer {layer % count}, head {head}: entropy {attention.entropy[head]:.2f}", fontsize=9)
        axis.grid(False)
    figure.colorbar(image, ax=axes, label="Attention", shrink=0.8 / math.ceil(len(heads) / 4))
    return figure


def plot_expert_load(diagnosis: Diagnosis) -> Figure:
    """The share of tokens that each layer sends to each expert."""
    loads = [layer.expert_load for layer in diagnosis.layers if layer.expert_load is not None]
    if not loads:
        raise ValueError("The model has no experts, so there is no load to plot.")
    figure, (axis,) = grid(1, scale=1.2)
    image = axis.imshow(np.array(loads).T, cmap="Oranges", vmin=0, vmax=1, aspect="auto")
    axis.set(title="Expert load", xlabel="Layer", ylabel="Expert")
    axis.locator_params(integer=True)
    axis.grid(False)
    figure.colorbar(image, label="Share of tokens")
    return figure


def by_name(diagnoses: Diagnoses) -> dict[str, Diagnosis]:
    if not diagnoses:
        raise ValueError("There is nothing to show. Give a diagnosis, or a dict of them by name.")
    return {"": diagnoses} if isinstance(diagnoses, Diagnosis) else {str(name): diagnoses[name] for name in diagnoses}


def token_label(token: str) -> str:
    """Short, and with what cannot be seen spelled out."""
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in token.strip(" ")) or "␣"
    return text if len(text) <= _LONGEST_TOKEN else text[: _LONGEST_TOKEN - 1] + "…"
