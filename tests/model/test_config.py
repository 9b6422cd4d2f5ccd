import json

import pytest
import torch
from helpers import VARIANTS, tiny_config
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM


@pytest.mark.parametrize(
    ("preset", "options", "count"),
    [
        ("2b", {}, 2_022_141_440),
        ("1.3b", {}, 1_315_723_264),
        ("1.3b", {"tie_word_embeddings": False}, 1_418_649_600),
        ("350m", {}, 354_823_168),
        ("124m", {}, 124_439_808),
    ],
)
def test_parameter_counts(preset, options, count):
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(GPT2BConfig.from_preset(preset, **options)).num_parameters() == count


def test_the_default_is_2b():
    assert AutoConfig.for_model("gpt2b").to_dict() == GPT2BConfig.from_preset("2b").to_dict()


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_a_config_survives_saving(options, tmp_path):
    config = tiny_config(**options)
    config.save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).to_diff_dict() == config.to_diff_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm_type": "rms"}, "`norm_type` must be one of layernorm, rmsnorm"),
        ({"hidden_act": "gleu"}, "`hidden_act` must be one of gelu"),
        ({"init_method": "xavier"}, "`init_method`.*xavier_uniform"),
        ({"num_hidden_layers": 0}, "`num_hidden_layers` must be a whole number of at least 1"),
        ({"num_hidden_layers": 10**12}, "`num_hidden_layers` must be at most"),
        ({"layer_norm_eps": -1e-5}, "`layer_norm_eps` must be a number above 0"),
        ({"attention_dropout": 1.0}, "`attention_dropout`"),
        ({"survival_prob": 0}, "`survival_prob`"),
        ({"gated_mlp": "false"}, "`gated_mlp` must be True or False"),
        ({"num_attention_heads": 5}, "`num_attention_heads`.*`hidden_size`"),
        ({"num_key_value_heads": 3}, "`num_key_value_heads`.*`num_attention_heads`"),
        ({"layer_types": ["full_attention"]}, "`layer_types`.*`num_hidden_layers`"),
        ({"layer_types": ["full", "full"]}, "`layer_types`.*axial_attention"),
        ({"num_experts": 2, "num_experts_per_tok": 3}, "`num_experts_per_tok`.*`num_experts`"),
        ({"parallel_residual": True, "norm_position": "post"}, "`parallel_residual`.*`norm_position`"),
        ({"is_causal": False, "layer_types": ["sliding_attention"] * 2}, "`is_causal`.*`layer_types`"),
        ({"position_embedding_type": "rope", "head_dim": 7}, "`position_embedding_type`.*`head_dim`"),
        ({"position_embedding_type": "rope", "rope_parameters": {"rope_type": "yam"}}, "`rope_parameters`.*yarn"),
        ({"position_embedding_type": "rope", "rope_parameters": {"rope_type": "linear"}}, "`rope_parameters`.*factor"),
        ({"hiden_size": 8}, "no field `hiden_size`.*`hidden_size`"),
    ],
    ids=str,
)
def test_bad_fields_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tiny_config(**options)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ValueError, match="124m"):
        GPT2BConfig.from_preset("125m")


def test_a_field_set_later_is_checked_when_the_model_is_built():
    config = tiny_config()
    config.norm_position = "after"
    with pytest.raises(ValueError, match="`norm_position`"):
        AutoModel.from_config(config)


def test_an_encoder_cannot_be_a_language_model():
    with pytest.raises(ValueError, match="is_causal"):
        GPT2BForCausalLM(tiny_config(is_causal=False))


JUNK = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers(min_value=2**31)
    | st.floats()
    | st.text(max_size=3)
    | st.lists(st.integers() | st.text(max_size=1) | st.just([]), max_size=2)
    | st.dictionaries(st.text(max_size=1), st.integers(), max_size=1)
)
FIELDS = list(GPT2BConfig.__annotations__)


def assert_runs(config):
    output = AutoModel.from_config(config)(torch.zeros(1, 2, dtype=torch.long))
    assert output[0].shape[:2] == (1, 2)


@pytest.mark.parametrize("name", FIELDS)
@settings(max_examples=15)
@given(JUNK)
def test_any_value_builds_a_model_or_is_refused_by_name(name, value):
    try:
        config = tiny_config(**{name: value})
    except ValueError as error:
        assert f"`{name}`" in str(error)
    else:
        assert_runs(config)


@settings(max_examples=150)
@given(
    st.sampled_from(["default", "linear", "dynamic", "yarn", "llama3"]),
    st.sampled_from(["rope_type", "rope_theta", "factor", "partial_rotary_factor", "low_freq_factor", "beta_fast"]),
    JUNK,
)
def test_any_rope_parameter_builds_a_model_or_is_refused_by_name(kind, key, value):
    rope = {"rope_type": kind, "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, key: value}
    try:
        config = tiny_config(position_embedding_type="rope", rope_parameters=rope)
    except ValueError as error:
        assert "`rope_parameters`" in str(error)
    else:
        assert_runs(config)


@settings(max_examples=60)
@given(st.lists(st.sampled_from(list(VARIANTS.values())), min_size=2, max_size=3))
def test_any_mix_of_options_survives_json_or_names_both_fields(variants):
    try:
        config = tiny_config(**{name: value for options in variants for name, value in options.items()})
    except ValueError as error:
        assert sum(f"`{name}`" in str(error) for name in FIELDS) == 2
    else:
        assert GPT2BConfig.from_dict(json.loads(config.to_json_string())).to_dict() == config.to_dict()


@pytest.mark.parametrize(("name", "meant"), [("n_layer", "num_hidden_layers"), ("hiden_size", "hidden_size")])
def test_a_size_under_a_wrong_name_is_refused(name, meant):
    with pytest.raises(ValueError, match=f"`{name}`.*`{meant}`"):
        GPT2BConfig(**{name: 2})
    assert getattr(GPT2BConfig.from_dict(tiny_config().to_dict() | {name: 2}), name) == 2


def test_another_architectures_folder_points_to_conversion(tmp_path):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="gpt2b convert"):
        GPT2BForCausalLM.from_pretrained(tmp_path)
