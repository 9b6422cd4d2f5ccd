"""What the architecture options cost in training, and attention over long inputs.

python benchmarks/options.py training --precision bf16
python benchmarks/options.py attention
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from common import DTYPES, alternate, peak_memory
from training import apart

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM, GPT2BModel, backends
from modeling_gpt2b.backends import eager_attention, sdpa_attention

# A sixth of `124m`: its width, with the blocks and the head in the same proportion.
SHAPE = {"num_hidden_layers": 2, "vocab_size": 8376}
PEER = "full, by PyTorch's fused kernel, no dropout"
SPARSE = ("sliding_attention", "block_sparse_attention", "axial_attention")
# Each has as many active weights as the default decoder, but for the grouped heads.
OPTIONS: dict[str, dict[str, Any]] = {
    **{scheme: {"position_embedding_type": scheme} for scheme in ("sinusoidal", "rope", "alibi", "relative")},
    **{kind: {"layer_types": [kind] * 2, "num_global_tokens": 4} for kind in SPARSE},
    "4 key and value heads": {"num_key_value_heads": 4},
    "Post-LN": {"norm_position": "post"},
    "RMSNorm": {"norm_type": "rmsnorm"},
    "QK norm": {"qk_norm": True},
    "gated SiLU": {"gated_mlp": True, "hidden_act": "silu", "intermediate_size": 2048},
    "parallel, scaled residual": {"parallel_residual": True, "residual_scale": 0.7},
    "top 2 of 8 experts": {"num_experts": 8, "intermediate_size": 1536},
    "RoPE, RMSNorm, QK norm and gated SiLU": {
        "position_embedding_type": "rope",
        "norm_type": "rmsnorm",
        "qk_norm": True,
        "gated_mlp": True,
        "hidden_act": "silu",
        "intermediate_size": 2048,
    },
}


def training_step(fields: dict[str, Any], precision: str) -> Callable[[], None]:
    """What `Trainer` does in a step, with every dropout on. One step has been taken."""
    torch.manual_seed(0)
    model = GPT2BForCausalLM(GPT2BConfig.from_preset("124m", **SHAPE, **fields)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    ids = torch.randint(model.config.vocab_size, (2, 1024))

    def step() -> None:
        with torch.autocast("cpu", enabled=precision == "bf16"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()
        optimizer.step()
        model.zero_grad()

    step()
    return step


def training(options: argparse.Namespace) -> None:
    default = training_step({}, options.precision)
    print("| Option | Step, s | Against the default |\n|---|---|---|")
    for name, fields in OPTIONS.items():
        if options.only in name:
            times = alternate({"default": default, name: training_step(fields, options.precision)}, options.rounds)
            print(f"| {name} | {times[name]:.2f} | {times[name] / times['default']:.2f}× |", flush=True)


def attention_costs(fields: dict[str, Any], length: int, rounds: int, tiled: bool) -> tuple[float, float, int]:
    """Forward and backward: seconds for a whole attention layer and for attention alone, and the most bytes added."""
    if not tiled:
        backends.tiled_attention = lambda *_: None  # type: ignore[assignment]
    fields = {"num_hidden_layers": 1, "vocab_size": 8, "position_embedding_type": "none"} | fields
    model = GPT2BModel(GPT2BConfig.from_preset("124m", max_position_embeddings=length, **fields)).train()
    layer = model.layers[0].self_attn

    def mask_for(hidden: torch.Tensor) -> Any:
        (mask,) = model._lay_out(hidden, None, None, None)[1].values()
        return mask

    def whole(hidden: torch.Tensor) -> None:
        layer(hidden, mask_for(hidden)).backward(hidden.detach())

    def alone(hidden: torch.Tensor) -> None:
        heads = layer._heads(hidden)
        output = sdpa_attention(heads, heads, heads, mask_for(hidden), layer.scaling, layer.dropout.p)
        output.backward(heads.detach().transpose(1, 2))

    short = torch.randn(1, 700, model.config.hidden_size, requires_grad=True)
    check = *[layer._heads(short)[:, :, :, :8]] * 3, mask_for(short), layer.scaling, 0.0
    torch.testing.assert_close(sdpa_attention(*check), eager_attention(*check)[0], atol=1e-4, rtol=1e-4)
    whole(short)
    before, hidden = peak_memory(), torch.randn(1, length, model.config.hidden_size, requires_grad=True)
    began = time.perf_counter()
    whole(hidden)
    first, added = time.perf_counter() - began, peak_memory() - before
    times = alternate({job.__name__: functools.partial(job, hidden) for job in (whole, alone)}, rounds)
    return min(first, times["whole"]), times["alone"], added


def attention(options: argparse.Namespace) -> None:
    cases: list[tuple[str, dict[str, Any], int]] = [(PEER, {"attention_dropout": 0.0}, options.length)]
    cases += [("full_attention", {}, options.length)]
    cases += [(name, OPTIONS[name], options.length) for name in ("alibi", "relative")]
    cases += [(kind, {"layer_types": [kind]}, options.length * times) for times in (1, 10) for kind in SPARSE]
    print("| Attention | Tokens | Layer, s | Without its projections, s | Added MiB |\n|---|---|---|---|---|")
    for name, fields, length in cases:
        if options.only in name:
            rounds = options.rounds if length == options.length and name in SPARSE else 1
            whole, alone, added = apart(attention_costs, fields, length, rounds, name != PEER)
            print(f"| {name} | {length:,} | {whole:.2f} | {alone:.2f} | {added / 2**20:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["training", "attention"])
    parser.add_argument("--precision", choices=DTYPES, default="fp32", help="of training; bf16 is autocast")
    parser.add_argument("--length", type=int, default=8192, help="of attention")
    parser.add_argument("--only", default="", help="run only the rows whose names contain this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    {"training": training, "attention": attention}[options.benchmark](options)


if __name__ == "__main__":
    main()
