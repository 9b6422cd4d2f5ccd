"""Every family, in and out, against its stock Transformers model."""

import json

import pytest
import torch
from checkpoints import (
    IDS,
    LLAMA_LIKE,
    VOCABULARY,
    assert_same_logits,
    assert_same_tensors,
    loaded,
    our_model,
    saved,
    stock_model,
    stored,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from modeling_gpt2b import GPT2BForCausalLM
from modeling_gpt2b.conversion import convert
from modeling_gpt2b.conversion.families import FAMILIES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = [
    *[(family, {}) for family in FAMILIES],
    ("gpt2", {"n_inner": 64, "tie_word_embeddings": False, "activation_function": "relu", "layer_norm_epsilon": 0.1}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 8}),
    ("llama", {"rope_parameters": LLAMA3}),
    ("mistral", {"sliding_window": 4}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "rope_parameters": YARN}),
    ("qwen3", {"attention_bias": True}),
    ("mixtral", {"num_experts_per_tok": 3, "sliding_window": 5}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5}),
    ("mpt", {"hidden_size": 48, "num_attention_heads": 6}),
    ("opt", {"do_layer_norm_before": False, "enable_bias": False}),
]


@pytest.mark.parametrize(("family", "fields"), VARIANTS)
def test_outputs_match_and_the_round_trip_returns_the_same_tensors(family, fields, tmp_path):
    stock = stock_model(family, **fields)
    result = convert(saved(stock, tmp_path / "stock"), tmp_path / "ours")
    ours = loaded(tmp_path / "ours")

    assert type(ours) is GPT2BForCausalLM
    assert result.max_logit_difference < 1e-4
    assert result.parameters == ours.num_parameters()
    assert_same_logits(ours, stock)
    greedy = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 8, "do_sample": False}
    assert ours.generate(IDS, **greedy).tolist() == stock.generate(IDS, **greedy).tolist()

    convert(tmp_path / "ours", tmp_path / "back", to=family, verify=False)
    before = stored(tmp_path / "stock")
    if family == "opt":
        before["model.decoder.embed_positions.weight"][:2] = 0
    assert_same_tensors(before, stored(tmp_path / "back"))
    assert_same_logits(loaded(tmp_path / "back"), stock, tolerance=0)


def test_the_default_decoder_exports_to_gpt2_and_names_the_dropout_it_leaves_out(tmp_path):
    ours = our_model()
    result = convert(saved(ours, tmp_path / "ours"), tmp_path / "stock", to="gpt2")
    assert "activation_dropout=0.1" in result.notes[0]
    assert_same_logits(loaded(tmp_path / "stock"), ours)
    assert not list((tmp_path / "stock").glob("*.py"))


def test_an_import_sets_dropouts_that_the_source_lacks_to_zero(tmp_path):
    convert(saved(stock_model("gpt2", attn_pdrop=0.3), tmp_path / "stock"), tmp_path / "ours", verify=False)
    config = loaded(tmp_path / "ours").config
    assert (config.attention_dropout, config.activation_dropout) == (0.3, 0)


def test_one_family_converts_straight_to_another_with_zeros_for_missing_biases(tmp_path):
    stock = stock_model("qwen2")
    convert(saved(stock, tmp_path / "qwen2"), tmp_path / "llama", to="llama")
    assert_same_logits(loaded(tmp_path / "llama"), stock)


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mpt", {"attn_config": {"clip_qkv": 6.0}}, "clip_qkv"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max"),
        ("opt", {"word_embed_proj_dim": 32}, "word_embed_proj_dim"),
        ("opt", {"_remove_final_layer_norm": True}, "_remove_final_layer_norm"),
    ],
)
def test_an_import_refuses_a_setting_by_name(family, fields, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        convert(saved(stock_model(family, **fields), tmp_path / "stock"), tmp_path / "ours")
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("gpt2", {"residual_scale": 0.5}, "residual_scale=0.5"),
        ("gpt2", {"num_key_value_heads": 2}, "num_key_value_heads=2"),
        ("gpt2", {"position_embedding_type": "alibi"}, "position_embedding_type='alibi'"),
        ("gpt2", {"layer_types": ["axial_attention"] * 2}, "layer_types"),
        ("llama", {}, "norm_type='layernorm'"),
        ("llama", LLAMA_LIKE | {"qk_norm": True}, "qk_norm"),
        ("llama", LLAMA_LIKE | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("mistral", LLAMA_LIKE | {"mlp_bias": True}, "mlp_bias"),
        ("mistral", LLAMA_LIKE | {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("mixtral", LLAMA_LIKE, "num_experts"),
        ("opt", {"layer_norm_eps": 1e-3}, "layer_norm_eps"),
    ],
)
def test_an_export_refuses_a_setting_by_name(family, fields, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        convert(saved(our_model(**fields), tmp_path / "ours"), tmp_path / "stock", to=family)
    assert not (tmp_path / "stock").exists()


CHANGES = {
    "attention_bias": False,
    "attention_output_bias": True,
    "mlp_bias": False,
    "norm_bias": False,
    "qk_norm": True,
    "parallel_residual": True,
    "hidden_act": "relu",
    "head_dim": 8,
    "intermediate_size": 40,
    "num_key_value_heads": 1,
    "layer_norm_eps": 0.05,
    "residual_scale": 0.7,
    "tie_word_embeddings": False,
    "position_embedding_type": "sinusoidal",
    "layer_types": ["sliding_attention"] * 2,
    "rope_parameters": {"rope_type": "linear", "factor": 2.0},
}


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(FAMILIES)), st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=2))
def test_an_export_is_exact_or_refused(tmp_path_factory, family, changed):
    folder = tmp_path_factory.mktemp("export")
    fields = dict(FAMILIES[family].fixed, sliding_window=4, num_experts=2 if family == "mixtral" else None)
    ours = our_model(**fields | {name: CHANGES[name] for name in changed})
    try:
        convert(saved(ours, folder / "ours"), folder / "stock", to=family, verify=False)
    except ValueError as error:
        assert any(name in str(error) for name in changed)
    else:
        assert json.loads((folder / "stock" / "config.json").read_text())["model_type"] == family
        assert_same_logits(loaded(folder / "stock"), ours)


@settings(max_examples=30)
@given(
    st.sampled_from(list(FAMILIES)),
    st.fixed_dictionaries(
        {
            "num_hidden_layers": st.integers(1, 3),
            "num_attention_heads": st.sampled_from([2, 4]),
            "hidden_size": st.sampled_from([32, 96]),
            "vocab_size": st.integers(VOCABULARY, VOCABULARY + 40),
            "tie_word_embeddings": st.booleans(),
        }
    ),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([20_000, 10**9]),
)
def test_any_shape_type_and_sharding_comes_back_bit_for_bit(tmp_path_factory, family, shape, dtype, shard_bytes):
    folder, stock = tmp_path_factory.mktemp("round-trip"), stock_model(family, **shape).to(dtype)
    if family == "opt":  # these two rows are never read, and so not kept
        stock.model.decoder.embed_positions.weight.data[:2] = 0
    convert(saved(stock, folder / "stock", max_shard_size=shard_bytes), folder / "ours")
    convert(folder / "ours", folder / "back", to=family, verify=False)
    assert_same_tensors(stored(folder / "stock"), stored(folder / "back"))
