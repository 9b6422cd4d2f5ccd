"""OPT: the default decoder, with norms before or after each branch, and positions that start at row 2."""

from ..family import QKV, Family, Module, layer_modules, same_names

OPT = Family(
    name="opt",
    architecture="OPTForCausalLM",
    fields={
        **same_names("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
        **dict.fromkeys(("attention_bias", "attention_output_bias", "mlp_bias"), "enable_bias"),
        "intermediate_size": "ffn_dim",
        "hidden_act": "activation_function",
        "initializer_range": "init_std",
        "attention_dropout": "attention_dropout",
        "residual_dropout": "dropout",
    },
    fixed={"layer_norm_eps": 1e-5},
    required={
        "word_embed_proj_dim": lambda theirs: theirs.hidden_size,
        "layer_norm_elementwise_affine": True,
        "_remove_final_layer_norm": lambda theirs: theirs._remove_final_layer_norm and not theirs.do_layer_norm_before,
    },
    training_only=("layerdrop",),
    read=lambda theirs: {"norm_position": "pre" if theirs.do_layer_norm_before else "post"},
    write=lambda ours: {"do_layer_norm_before": ours.norm_position == "pre"},
    modules=(
        Module("model.decoder.embed_tokens", "model.embed_tokens"),
        Module("model.decoder.embed_positions", "model.embed_positions", unused_rows=2),
        Module("model.decoder.final_layer_norm", "model.norm"),
        *layer_modules(
            "model.decoder.layers",
            {
                **same_names(*QKV),
                "self_attn.out_proj": "self_attn.o_proj",
                "self_attn_layer_norm": "input_layernorm",
                "final_layer_norm": "post_attention_layernorm",
                "fc1": "mlp.up_proj",
                "fc2": "mlp.down_proj",
            },
        ),
    ),
)
