"""MPT: ALiBi, and no biases. Transformers ignores several of its fields, so only their defaults are trusted."""

from ..family import BIASES, QKV, Family, Module, layer_modules

MPT = Family(
    name="mpt",
    architecture="MptForCausalLM",
    fields={
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "max_position_embeddings": "max_seq_len",
        "layer_norm_eps": "layer_norm_epsilon",
        "initializer_range": "initializer_range",
    },
    fixed={"position_embedding_type": "alibi", **dict.fromkeys(BIASES, False)},
    required={
        "expansion_ratio": 4,
        "no_bias": True,
        "logit_scale": None,
        "norm_type": lambda theirs: theirs.norm_type if "layernorm" in theirs.norm_type else "layernorm",
        "attn_config.attn_type": "multihead_attention",
        "attn_config.alibi": True,
        "attn_config.alibi_bias_max": 8,
        "attn_config.clip_qkv": None,
        "attn_config.softmax_scale": None,
        "attn_config.prefix_lm": False,
        "attn_config.qk_ln": False,
    },
    training_only=("attn_config.attn_pdrop", "emb_pdrop", "resid_pdrop"),
    write=lambda ours: {"use_cache": True},
    prefix="transformer.",
    modules=(
        Module("transformer.wte", "model.embed_tokens"),
        Module("transformer.norm_f", "model.norm"),
        *layer_modules(
            "transformer.blocks",
            {
                "norm_1": "input_layernorm",
                "norm_2": "post_attention_layernorm",
                "attn.Wqkv": QKV,
                "attn.out_proj": "self_attn.o_proj",
                "ffn.up_proj": "mlp.up_proj",
                "ffn.down_proj": "mlp.down_proj",
            },
        ),
    ),
)
