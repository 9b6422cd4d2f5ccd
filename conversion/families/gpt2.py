"""GPT-2: the default decoder, with q, k and v in one matrix and every matrix transposed."""

from ..family import QKV, Family, Module, layer_modules

GPT2 = Family(
    name="gpt2",
    architecture="GPT2LMHeadModel",
    fields={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
        "layer_norm_eps": "layer_norm_epsilon",
        "initializer_range": "initializer_range",
        "embedding_dropout": "embd_pdrop",
        "attention_dropout": "attn_pdrop",
        "residual_dropout": "resid_pdrop",
    },
    fixed={},
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    prefix="transformer.",
    modules=(
        Module("transformer.wte", "model.embed_tokens"),
        Module("transformer.wpe", "model.embed_positions"),
        Module("transformer.ln_f", "model.norm"),
        *layer_modules("transformer.h", {"ln_1": "input_layernorm", "ln_2": "post_attention_layernorm"}),
        *layer_modules(
            "transformer.h",
            {
                "attn.c_attn": QKV,
                "attn.c_proj": "self_attn.o_proj",
                "mlp.c_fc": "mlp.up_proj",
                "mlp.c_proj": "mlp.down_proj",
            },
            transposed=True,
        ),
    ),
)
