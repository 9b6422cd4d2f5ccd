"""Small models and batches that the tests share."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM
from modeling_gpt2b.configuration_gpt2b import DROPOUTS
from modeling_gpt2b.versions import CACHE_NAME

VOCAB = 97
SPARSE = {"sliding_window": 5, "attention_block_size": 3, "num_global_tokens": 2}
LLAMA_LIKE = {
    "position_embedding_type": "rope",
    "norm_type": "rmsnorm",
    "gated_mlp": True,
    "hidden_act": "silu",
    "num_key_value_heads": 2,
    "attention_bias": False,
    "attention_output_bias": False,
    "mlp_bias": False,
}
# Between them, these use every option of the decoder.
VARIANTS = {
    "default": {},
    "llama": {**LLAMA_LIKE, "qk_norm": True, "tie_word_embeddings": False},
    "neox": {"position_embedding_type": "rope", "partial_rotary_factor": 0.5, "parallel_residual": True},
    "alibi": {"position_embedding_type": "alibi", "num_attention_heads": 6, "head_dim": 16, "norm_bias": False},
    "relative": {"position_embedding_type": "relative", "norm_position": "post", "hidden_act": "relu"},
    "sliding": {**LLAMA_LIKE, **SPARSE, "layer_types": ["sliding_attention", "full_attention"]},
    "sparse": {
        **SPARSE,
        "position_embedding_type": "sinusoidal",
        "layer_types": ["block_sparse_attention", "axial_attention"],
        "residual_scale": 0.7,
    },
    "experts": {"num_experts": 4, "position_embedding_type": "none", "hidden_act": "gelu_new"},
    "mixtral": {**LLAMA_LIKE, "num_experts": 4},
}


def tiny_config(**overrides):
    """The `tiny` preset with a small vocabulary and no dropout."""
    return GPT2BConfig.from_preset("tiny", **{"vocab_size": VOCAB, **dict.fromkeys(DROPOUTS, 0.0), **overrides})


def tiny_model(cls=GPT2BForCausalLM, seed=0, **overrides):
    """In eval mode, with weights large enough, and biases and norms uneven enough, that a mistake shows."""
    torch.manual_seed(seed)
    model = cls(tiny_config(**overrides))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 0.1 if parameter.ndim == 1 else 1.0 if "relative" in name else parameter.shape[-1] ** -0.5
            parameter.add_(torch.randn_like(parameter) * spread)
    return model.eval()


def random_ids(rows, length, seed=0):
    return torch.randint(1, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def padded(rows, side):
    """`input_ids` and `attention_mask` for rows of different lengths."""
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(rows, batch_first=True, padding_side=side),
        "attention_mask": pad([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side),
    }


def packed(rows):
    """`input_ids` and `position_ids` for documents laid end to end."""
    return {
        "input_ids": torch.cat(rows)[None],
        "position_ids": torch.cat([torch.arange(len(row)) for row in rows])[None],
    }


def cache_of(output):
    return getattr(output, CACHE_NAME)


def gradients(model, **batch):
    """The loss and every parameter's gradient."""
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def stock_tensors(ours):
    """Our tensors (weights or gradients) under stock GPT-2's names. Written apart from `conversion/` on purpose."""
    names = {"wte": "embed_tokens", "wpe": "embed_positions"}
    stock = {f"transformer.{theirs}.weight": ours[f"model.{name}.weight"] for theirs, name in names.items()}
    parts = {
        "ln_1": ["input_layernorm"],
        "ln_2": ["post_attention_layernorm"],
        "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.c_proj": ["self_attn.o_proj"],
        "mlp.c_fc": ["mlp.up_proj"],
        "mlp.c_proj": ["mlp.down_proj"],
    }
    for kind in ("weight", "bias"):
        stock[f"transformer.ln_f.{kind}"] = ours[f"model.norm.{kind}"]
        for layer in range(sum(name.endswith("input_layernorm.weight") for name in ours)):
            for theirs, sources in parts.items():
                joined = torch.cat([ours[f"model.layers.{layer}.{source}.{kind}"] for source in sources])
                stock[f"transformer.h.{layer}.{theirs}.{kind}"] = joined.t().contiguous()
    return stock


def stock_twin(model):
    """Stock GPT-2 with the weights of a default decoder."""
    config = model.config
    shape = {"n_embd": config.hidden_size, "n_layer": config.num_hidden_layers, "n_head": config.num_attention_heads}
    twin = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=config.vocab_size,
            n_positions=config.max_position_embeddings,
            activation_function="gelu",
            bos_token_id=config.bos_token_id,
            eos_token_id=config.eos_token_id,
            **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
            **shape,
        )
    )
    weights = stock_tensors(model.state_dict())
    twin.load_state_dict(weights | {"lm_head.weight": weights["transformer.wte.weight"]})
    return twin.train(model.training)


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def assert_near(actual, expected, dtype=torch.float32, name="", slack=1):
    """Compare with a float32 result from the CPU, by the size of the error beside the size of the result."""
    error = (actual.detach().cpu().float() - expected).norm() / expected.norm().clamp(min=1e-3)
    assert actual.shape == expected.shape and error < slack * TOLERANCE[dtype], f"{name} is off by {error:.2g}"
