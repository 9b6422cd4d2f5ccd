"""From figures to sentences. Each rule is a function, and its threshold stands beside the reason for it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from ..configuration_gpt2b import GPT2BConfig
from .results import Diagnosis, Finding, ModuleStatistics, Summary, WeightStatistics, ratio

OUT_OF_LINE = 10  # times a layer's peers
WITH_DEPTH = 100  # times, from the first layer to the last
LARGEST_GRADIENT = 100
ROUNDING = 1e-6  # the deviation that float32 sums can find in equal values, as a share of them
DEAD_SHARE = 0.99  # trained ReLU layers are sparse, and a short batch leaves most of their units silent
COLLAPSED_ROUTER = 0.9  # of the way from an even load to the same experts for every token
FEWEST_TOKENS = 32  # fewer say nothing about a router, a unit or an entropy
SATURATED_ENTROPY, SATURATED_LOGIT = 0.1, 50  # a share of the uniform entropy; trained heads reach either one alone
UNTRAINED_EXCESS_LOSS, TRAINED_LOSS_RATIO = 2.0, 1.5  # a trained model may be sure and wrong on strange text


def find_faults(diagnosis: Diagnosis, config: GPT2BConfig) -> list[Finding]:
    if broken := list(_broken_weights(diagnosis)) or list(_broken_output(diagnosis)):
        return broken  # every figure after a NaN is its consequence
    findings = [*_blank_weights(diagnosis), *_weights_out_of_line(diagnosis)]
    findings += [*_jumps(diagnosis, config), *_cut_gradient(diagnosis)]
    if not findings:  # or one layer would pass for a trend
        findings += _trends(diagnosis, config)
    findings += _large_gradient(diagnosis)
    if diagnosis.token_count >= FEWEST_TOKENS:
        findings += [*_dead_layers(diagnosis, config), *_collapsed_routers(diagnosis, config)]
        findings += _saturated_attention(diagnosis, config)
    return [*findings, *_high_loss(diagnosis, config)]


def place(layer: int | None) -> str:
    return "Outside the layers" if layer is None else f"Layer {layer}"


def _finding(kind: str, layer: int | None, field: str | None, text: str) -> Finding:
    return Finding(kind, layer, field, f"{place(layer)}: {text}")


def _and_others(layers: list[int]) -> str:
    more = len(layers) - 1
    return "" if not more else f" So does layer {layers[1]}." if more == 1 else f" So do {more} later layers."


def _non_finite(summary: Summary) -> str:
    counts = {"NaN": summary.nan, "infinite": summary.inf}
    kinds = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"{kinds} value" + "s" * (summary.nan + summary.inf > 1)


def _broken_weights(diagnosis: Diagnosis) -> Iterator[Finding]:
    if broken := [weight for weight in diagnosis.weights.values() if not weight.values.is_finite]:
        first, more = broken[0], len(broken) - 1
        others = f" Others that are not finite: {more}, the last being {broken[-1].name}." if more else ""
        text = (
            f"{first.name} holds {_non_finite(first.values)}.{others} Training diverged, or the file is damaged. Go "
            "back to an earlier checkpoint, and lower `learning_rate`."
        )
        yield _finding("non_finite_weight", first.layer, "learning_rate", text)


def _broken_output(diagnosis: Diagnosis) -> Iterator[Finding]:
    if first := next((module for module in diagnosis.modules.values() if not module.output.is_finite), None):
        text = (
            f"{first.name} is the first to put out {_non_finite(first.output)}. The weights are finite, so a number "
            "overflowed or the input held one. Use a `dtype` of bfloat16 or float32, and look at the sizes before it."
        )
        yield _finding("non_finite_output", first.layer, "dtype", text)


def _is_blank(weight: WeightStatistics) -> bool:
    """A matrix of one value, or a norm of zeros. Biases and adapters start as zeros."""
    if weight.expected_std is None:
        return weight.name.endswith("norm.weight") and not weight.values.largest
    return weight.values.std <= ROUNDING * weight.values.largest


def _blank_weights(diagnosis: Diagnosis) -> Iterator[Finding]:
    if blank := [weight for weight in diagnosis.weights.values() if _is_blank(weight)]:
        first, more = blank[0], len(blank) - 1
        state = f"is {first.values.mean:.3g} everywhere" if first.values.largest else "is all zeros"
        others = f" Others that are blank: {more}, the last being {blank[-1].name}." if more else ""
        text = (
            f"{first.name} {state}, so its output tells no tokens apart.{others} Unless that is meant, as in a layer "
            "added to change nothing at first, it was never initialized or the file is damaged: check its source."
        )
        yield _finding("blank_weight", first.layer, None, text)


def _weights_out_of_line(diagnosis: Diagnosis) -> Iterator[Finding]:
    """Training moves all layers away from the scheme, so each matrix is held against the same one in other layers."""
    matrices = [
        (weight, weight.layer, weight.ratio)
        for weight in diagnosis.weights.values()
        if weight.layer is not None and weight.ratio and not _is_blank(weight)
    ]
    by_role: dict[str, dict[int, float]] = defaultdict(dict)
    for weight, layer, scale in matrices:
        by_role[weight.role][layer] = scale
    odd: dict[int, list[tuple[float, WeightStatistics]]] = defaultdict(list)
    for weight, layer, scale in matrices:
        peers = [value for other, value in by_role[weight.role].items() if other != layer] or [1.0]
        # Of two middle values, the one nearer the scheme: the other may be the faulty layer's.
        usual = min(statistics.median_low(peers), statistics.median_high(peers), key=distance)
        if distance(scale / usual) > OUT_OF_LINE and distance(scale) > distance(usual):
            odd[layer].append((scale / usual, weight))
    for layer, weights in odd.items():
        factor, worst = max(weights, key=lambda pair: distance(pair[0]))
        others = f", and {len(weights) - 1} more of its matrices are out of line too" if len(weights) > 1 else ""
        text = (
            f"{worst.name} has a deviation of {worst.values.std:.3g} where the scheme gives {worst.expected_std:.3g}. "
            f"That is {factor:.3g} times its peers in other layers{others}. It was scaled, loaded wrongly or blown up "
            "in training: check its source against `initializer_range`, or lower `learning_rate`."
        )
        yield _finding("weight_scale", layer, "initializer_range", text)


def distance(factor: float) -> float:
    """How many times larger or smaller than 1."""
    return max(factor, ratio(1, factor))


def _jumps(diagnosis: Diagnosis, config: GPT2BConfig) -> Iterator[Finding]:
    """A layer that drowns what came before it. The first always drowns the embeddings, so peers count too."""
    written = [0.0] * len(diagnosis.layers)
    for module in diagnosis.modules.values():
        if module.layer is not None and module.role in ("self_attn", "cross_attn", "mlp"):
            written[module.layer] = max(written[module.layer], module.size * config.residual_scale)
    for layer in diagnosis.layers:
        entering = ratio(layer.residual.size, layer.growth)
        peers = written[: layer.index] + written[layer.index + 1 :]
        leaving = layer.residual.size if config.norm_position == "pre" else 0.0  # a norm sets it otherwise
        usual = max(entering, statistics.median_low(peers or [math.inf]))
        if (factor := ratio(max(written[layer.index], leaving), usual)) > OUT_OF_LINE:
            text = (
                f"the activations explode. It writes {factor:.3g} times as much as the residual stream holds or other "
                "layers write, and drowns them. Check its weights and norms, or lower `residual_scale`."
            )
            yield _finding("exploding_activations", layer.index, "residual_scale", text)
            return
        if layer.index and layer.growth < 1 / OUT_OF_LINE:
            text = (
                f"the activations vanish. The residual stream leaves it at {layer.growth:.3g} times the size that came "
                "in. Its output was scaled down, or with `norm_position`='post' its last norm's weights have shrunk."
            )
            yield _finding("vanishing_activations", layer.index, "norm_position", text)
            return


def _cut_gradient(diagnosis: Diagnosis) -> Iterator[Finding]:
    cut = [module for module in diagnosis.modules.values() if module.gradient is None]
    if cut and diagnosis.no_gradients is None:
        others = f" or {len(cut) - 1} modules before it" if len(cut) > 1 else ""
        text = (
            f"no gradient reaches {cut[-1].name}{others}, so they cannot learn. No config field does that: look for a "
            "`detach()` or `no_grad()` in a hook or a replaced `forward`."
        )
        yield _finding("detached", cut[-1].layer, None, text)


def _trends(diagnosis: Diagnosis, config: GPT2BConfig) -> Iterator[Finding]:
    streams = [layer.residual for layer in diagnosis.layers]
    first, last = streams[0], streams[-1]
    if grown := next((stream for stream in streams if stream.size > WITH_DEPTH * first.size), None):
        text = (
            f"the activations explode with depth. The residual stream has grown from {first.size:.3g} after layer 0 to "
            f"{grown.size:.3g} here, and ends at {last.size:.3g}. Lower `residual_scale`, or use "
            "`init_strategy`='sqrt_depth'."
        )
        yield _finding("exploding_activations", grown.layer, "residual_scale", text)
    floor = max(first.size / WITH_DEPTH, math.sqrt(config.layer_norm_eps) / OUT_OF_LINE)
    if last.size < floor:
        faded = next(stream for stream in streams if stream.size < floor)
        text = (
            f"the activations vanish. The residual stream has a size of {faded.size:.3g} here and ends at "
            f"{last.size:.3g}, so the weights are too small. Raise `initializer_range`."
        )
        yield _finding("vanishing_activations", faded.layer, "initializer_range", text)
    if last.gradient is not None and first.gradient is not None:
        yield from _gradient_trend(streams, last.gradient.std, first.gradient.std, config)


def _gradient_trend(
    streams: list[ModuleStatistics], top: float, bottom: float, config: GPT2BConfig
) -> Iterator[Finding]:
    if not distance(ratio(bottom, top)) > WITH_DEPTH:
        return
    where = next(s for s in reversed(streams) if s.gradient and distance(ratio(s.gradient.std, top)) > WITH_DEPTH)
    verb, kind = ("explode", "exploding_gradients") if bottom > top else ("vanish", "vanishing_gradients")
    field, cause = (
        ("norm_position", "Each norm after a sum rescales them. Use `norm_position`='pre'")
        if config.norm_position == "post"
        else ("initializer_range", "The weights are too large for this depth. Lower `initializer_range`")
    )
    text = (
        f"the gradients {verb} with depth. Their deviation goes from {top:.3g} at the last layer to {bottom:.3g} at "
        f"the first, and has changed {WITH_DEPTH} times by here. {cause}, or lower `residual_scale`."
    )
    yield _finding(kind, where.layer, field, text)


def _large_gradient(diagnosis: Diagnosis) -> Iterator[Finding]:
    """The first on the way back. Those before it inherit the fault."""
    backward = [(module, module.gradient) for module in reversed(diagnosis.modules.values()) if module.gradient]
    for module, gradient in backward:
        if not gradient.is_finite:
            text = (
                f"going backward, the gradient of {module.name} is the first with {_non_finite(gradient)}. It "
                "overflowed in the step after that module. Use a `dtype` of bfloat16 or float32."
            )
            yield _finding("non_finite_gradient", module.layer, "dtype", text)
            return
    for module, gradient in backward:
        if gradient.largest > LARGEST_GRADIENT:
            text = (
                f"going backward, the gradient of {module.name} is the first above {LARGEST_GRADIENT}, at "
                f"{gradient.largest:.3g}. The weights after it are too large. Lower `initializer_range`."
            )
            yield _finding("large_gradient", module.layer, "initializer_range", text)
            return


def _dead_layers(diagnosis: Diagnosis, config: GPT2BConfig) -> Iterator[Finding]:
    for layer in diagnosis.layers:
        if layer.silent_units is not None and layer.silent_units >= DEAD_SHARE:
            remedy = "use `hidden_act`='gelu'" if "relu" in config.hidden_act else "check `hidden_act`"
            text = (
                f"the MLP is dead: {layer.silent_units:.0%} of its units fire for no token. Their inputs are zero or "
                f"far below it, often after too large a step. Lower `learning_rate`, or {remedy}."
            )
            yield _finding("dead_layer", layer.index, "hidden_act", text)


def _collapsed_routers(diagnosis: Diagnosis, config: GPT2BConfig) -> Iterator[Finding]:
    top_k = config.num_experts_per_tok
    for layer in diagnosis.layers:
        if (load := layer.expert_load) is not None and len(load) > top_k:
            busiest = sorted(sorted(range(len(load)), key=load.__getitem__)[-top_k:])
            share, even = sum(load[expert] for expert in busiest) / top_k, top_k / len(load)
            if share - even > COLLAPSED_ROUTER * (1 - even):
                text = (
                    f"the router has collapsed. It sends {share:.0%} of the load to experts {busiest}, whose even "
                    f"share is {even:.0%}, so the others do not learn. Raise `router_aux_loss_coef`."
                )
                yield _finding("collapsed_router", layer.index, "router_aux_loss_coef", text)


def _saturated_attention(diagnosis: Diagnosis, config: GPT2BConfig) -> Iterator[Finding]:
    saturated = {
        layer.index: attention
        for layer in diagnosis.layers
        for attention in (layer.cross_attention, layer.attention)
        if attention is not None
        and attention.largest_logit > SATURATED_LOGIT
        and attention.mean_entropy < SATURATED_ENTROPY * attention.uniform_entropy
    }
    if saturated:
        index, attention = next(iter(saturated.items()))
        field, remedy = ("learning_rate", "Lower `learning_rate`") if config.qk_norm else ("qk_norm", "Set `qk_norm`")
        text = (
            f"it attends to one key at a time, with logits up to {attention.largest_logit:.3g} and an entropy of "
            f"{attention.mean_entropy:.2f} of a possible {attention.uniform_entropy:.2f}.{_and_others([*saturated])} "
            f"Queries and keys are too large, which often comes before a divergence. {remedy}."
        )
        yield _finding("saturated_attention", index, field, text)


def _high_loss(diagnosis: Diagnosis, config: GPT2BConfig) -> Iterator[Finding]:
    loss, uniform = diagnosis.loss, diagnosis.uniform_loss
    if loss is None or uniform is None:
        return
    ratios = [weight.ratio for weight in diagnosis.weights.values() if weight.ratio is not None]
    is_untrained = bool(ratios) and abs(statistics.median(ratios) - 1) < 0.05
    if loss <= (uniform + UNTRAINED_EXCESS_LOSS if is_untrained else uniform * TRAINED_LOSS_RATIO):
        return
    logits = diagnosis.modules["lm_head"].output
    if not is_untrained:
        field, cause = None, "The weights are damaged, or the tokens are not from the model's own tokenizer."
    elif config.tie_word_embeddings and logits.std < UNTRAINED_EXCESS_LOSS:  # the spread alone adds std² / 2
        field = "tie_word_embeddings"
        cause = (
            "Each token's embedding reaches the tied head almost unchanged, so the model predicts its own input. "
            "Set `tie_word_embeddings`=False."
        )
    else:
        field, cause = (
            "initializer_range",
            f"The logits have a deviation of {logits.std:.3g}. Lower `initializer_range`.",
        )
    text = f"The head: the loss is {loss:.2f}, and guessing evenly gives ln(vocabulary) = {uniform:.2f}. {cause}"
    yield Finding("high_loss", None, field, text)
