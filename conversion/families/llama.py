"""Llama. Its weights have our names, and the families that descend from it start from these tables."""

from ..family import BIASES, Family, same_names

FIELDS = {
    **same_names("hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    **same_names("num_attention_heads", "num_key_value_heads", "head_dim", "rope_parameters"),
    **same_names("hidden_act", "attention_dropout", "initializer_range"),
    "layer_norm_eps": "rms_norm_eps",
}
FIXED = {"position_embedding_type": "rope", "norm_type": "rmsnorm", "gated_mlp": True, **dict.fromkeys(BIASES, False)}
ATTENTION_BIASES = {"attention_bias": "attention_bias", "attention_output_bias": "attention_bias"}

LLAMA = Family(
    name="llama",
    architecture="LlamaForCausalLM",
    fields=FIELDS | ATTENTION_BIASES | same_names("mlp_bias"),
    fixed=FIXED,
    required={"rope_parameters.partial_rotary_factor": 1.0},
)
