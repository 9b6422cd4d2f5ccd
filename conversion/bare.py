"""Checkpoints that come without a config: nanoGPT's, and the tutorial layout. The tensors' shapes stand in for it."""

import math
import re
from dataclasses import replace

from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.configuration_gpt2b import DROPOUTS
from modeling_gpt2b.stored_files import some_of

from .families.gpt2 import GPT2
from .family import BIASES, QKV, Fields, Module, layer_modules
from .lazy import LazyModel
from .reading import Checkpoint
from .tensors import import_tensors

NANOGPT = tuple(replace(module, transposed=False) for module in GPT2.modules)
_GPT2_VOCABULARY = 50257


def _tutorial(layers: str, is_fused: bool) -> tuple[Module, ...]:
    attention = {"attn.qkv_proj": QKV} if is_fused else {name.removeprefix("self_"): name for name in QKV}
    others = {
        "ln1": "input_layernorm",
        "ln2": "post_attention_layernorm",
        "attn.out_proj": "self_attn.o_proj",
        "ff.fc1": "mlp.up_proj",
        "ff.fc2": "mlp.down_proj",
    }
    return (
        Module("wte", "model.embed_tokens"),
        Module("wpe", "model.embed_positions"),
        Module("ln_f", "model.norm"),
        *layer_modules(layers, {**attention, **others}),
    )


def import_bare(checkpoint: Checkpoint, num_heads: int | None) -> tuple[LazyModel, str]:
    """Our model for such a checkpoint, and the layout's name."""
    shapes = checkpoint.shapes
    layers = next((name for name in ("blocks", "layers") if f"{name}.0.ln1.weight" in shapes), None)
    fused = shapes.get("transformer.h.0.attn.c_attn.weight")
    if layers:
        layout, modules = "tutorial", _tutorial(layers, f"{layers}.0.attn.qkv_proj.weight" in shapes)
    elif fused and fused[0] > fused[-1]:  # stock GPT-2 has the same names, and transposed matrices
        layout, modules = "nanoGPT", NANOGPT
    else:
        raise ValueError(
            f"Tensors named {some_of(shapes, 3)} are in neither nanoGPT's layout nor the tutorial's. "
            "A Transformers checkpoint needs its config.json beside it."
        )
    theirs = {part.removeprefix("model.").removeprefix("layers.{}."): m.theirs for m in modules for part in m.parts}

    def matrix(module: str) -> tuple[int, int]:
        name = f"{theirs[module].format(0)}.weight"
        name = "lm_head.weight" if module == "embed_tokens" and name not in shapes else name
        if len(shapes.get(name, ())) != 2:
            raise ValueError(
                f"The checkpoint lacks the matrix {theirs[module].format(0)}.weight of the {layout} layout."
            )
        return shapes[name][0], shapes[name][1]

    vocabulary, width = matrix("embed_tokens")
    biased = ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "input_layernorm")
    fields: Fields = dict.fromkeys(DROPOUTS, checkpoint.model_args.get("dropout", 0.0)) | {"activation_dropout": 0.0}
    fields |= {bias: f"{theirs[module].format(0)}.bias" in shapes for bias, module in zip(BIASES, biased, strict=True)}
    end_of_text = _GPT2_VOCABULARY - 1 if has_gpt2_vocabulary(vocabulary) else None
    config = GPT2BConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=matrix("mlp.up_proj")[0],
        max_position_embeddings=matrix("embed_positions")[0],
        num_hidden_layers=len({found[0] for name in shapes if (found := re.search(r"\.\d+\.", name))}),
        num_attention_heads=_heads(checkpoint, width, num_heads),
        bos_token_id=end_of_text,
        eos_token_id=end_of_text,
        **fields,
    )
    return import_tensors(checkpoint, config, modules), layout


def has_gpt2_vocabulary(size: int) -> bool:
    """Whether a vocabulary is GPT-2's, perhaps padded to a multiple of 64 as nanoGPT does."""
    return size in (_GPT2_VOCABULARY, 50304)


def _heads(checkpoint: Checkpoint, width: int, given: int | None) -> int:
    stored = checkpoint.model_args.get("n_head")
    heads = stored if given is None else given
    if heads is None:
        raise ValueError("This checkpoint does not store its number of attention heads. Give it with --num-heads.")
    if heads < 1 or width % heads:
        raise ValueError(f"--num-heads {heads} does not divide the checkpoint's width of {width}.")
    if stored not in (None, heads):
        raise ValueError(f"--num-heads {heads} contradicts the checkpoint, which has n_head={stored}.")
    for name, read in checkpoint.weights.items():
        # The tolerance allows for a scale that was stored in bfloat16.
        if name.endswith(".attn.scale") and not math.isclose(
            scale := float(read()), (heads / width) ** 0.5, rel_tol=5e-3
        ):
            raise ValueError(
                f"{name} is {scale:.4g}, 1/√head_dim for {width * scale**2:.3g} heads, not --num-heads {heads}."
            )
    return heads
