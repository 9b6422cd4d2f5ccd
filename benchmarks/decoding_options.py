"""The time of a decoded token with each architecture option, over that of the default decoder of equal active size."""

import argparse
import statistics
from typing import Any

import torch
from common import DTYPES, generate, random_text

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM


def variants(config: GPT2BConfig) -> dict[str, dict[str, Any]]:
    layers, inner = config.num_hidden_layers, config.intermediate_size
    positions = ("sinusoidal", "rope", "alibi", "relative", "none")
    patterns = ("sliding_attention", "block_sparse_attention", "axial_attention")
    return {
        **{name: {"position_embedding_type": name} for name in positions},
        **{name: {"layer_types": [name] * layers} for name in patterns},
        "grouped queries": {"num_key_value_heads": config.num_attention_heads // 4},
        "post-norm": {"norm_position": "post"},
        "RMSNorm and QK norm": {"norm_type": "rmsnorm", "qk_norm": True},
        "gated MLP": {"gated_mlp": True, "hidden_act": "silu", "intermediate_size": inner * 2 // 3},
        "another activation": {"hidden_act": "relu2"},
        "parallel, scaled residual": {"parallel_residual": True, "residual_scale": 0.7},
        "top-2 of 8 experts": {"num_experts": 8, "intermediate_size": inner // 2},
    }


@torch.no_grad()
def build(config: GPT2BConfig, dtype: torch.dtype) -> GPT2BForCausalLM:
    """Every weight is cut from one random block, which is much quicker than drawing each."""
    with torch.device("meta"):
        model = GPT2BForCausalLM(config).to(dtype)
    model.to_empty(device="cpu").tie_weights()
    block = torch.randn(2**20 + 1).mul(0.02).to(dtype)
    for name, parameter in model.named_parameters():
        for part in parameter.view(-1).split(len(block)):
            part.copy_(block[: len(part)] + ("norm.weight" in name))
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="124m")
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--only", nargs="*", help="words from the options' names")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    dtype, prompt, text = DTYPES[options.precision], 300, random_text(1, 364)
    default = build(GPT2BConfig.from_preset(options.preset), dtype)
    generate(default, text, prompt)
    for name, fields in variants(default.config).items():
        if options.only is None or any(word in name for word in options.only):
            model = build(GPT2BConfig.from_preset(options.preset, **fields), dtype)
            generate(model, text[:, : prompt + 6], prompt)  # compiles its kernels
            ratios = [generate(model, text, prompt) / generate(default, text, prompt) for _ in range(options.rounds)]
            print(f"{name}: {statistics.median(ratios):.2f}", flush=True)


if __name__ == "__main__":
    main()
