"""GPT-NeoX and Pythia: partial RoPE, a parallel residual, and q, k and v stacked head by head."""

from ..family import QKV, Family, Module, layer_modules, same_names
from .llama import ATTENTION_BIASES

GPT_NEOX = Family(
    name="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    fields={
        **same_names("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
        **same_names("max_position_embeddings", "rope_parameters", "hidden_act", "layer_norm_eps"),
        **same_names("attention_dropout", "initializer_range"),
        **ATTENTION_BIASES,
        "parallel_residual": "use_parallel_residual",
        "embedding_dropout": "hidden_dropout",
        "residual_dropout": "hidden_dropout",
    },
    fixed={"position_embedding_type": "rope"},
    # Where the factor is not given, GPT-NeoX rotates a quarter of each head.
    write=lambda ours: {"rope_parameters": {"partial_rotary_factor": 1.0, **(ours.rope_parameters or {})}},
    prefix="gpt_neox.",
    modules=(
        Module("gpt_neox.embed_in", "model.embed_tokens"),
        Module("gpt_neox.final_layer_norm", "model.norm"),
        Module("embed_out", "lm_head"),
        *layer_modules("gpt_neox.layers", {"attention.query_key_value": QKV}, by_head=True),
        *layer_modules(
            "gpt_neox.layers",
            {
                **same_names("input_layernorm", "post_attention_layernorm"),
                "attention.dense": "self_attn.o_proj",
                "mlp.dense_h_to_4h": "mlp.up_proj",
                "mlp.dense_4h_to_h": "mlp.down_proj",
            },
        ),
    ),
)
