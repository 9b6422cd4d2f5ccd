"""Planted faults are found and located, and healthy models raise no alarm."""

import math
import subprocess
import sys

import pytest
import torch
from helpers import VARIANTS, random_ids, tiny_config

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM
from modeling_gpt2b.conversion import convert
from modeling_gpt2b.diagnostics import diagnose, diagnose_each, render_report
from modeling_gpt2b.initialization import METHODS
from modeling_gpt2b.pretrained import load_model, load_tokenizer

IDS = random_ids(2, 48)
FIRST_MIDDLE_AND_LAST = pytest.mark.parametrize("layer", [0, 2, 3])


def fresh(**fields):
    torch.manual_seed(0)
    return GPT2BForCausalLM(tiny_config(**{"num_hidden_layers": 4, **fields})).requires_grad_(False)


def assert_located(model, kind, layer, *words):
    findings = diagnose(model, IDS).findings
    assert (findings[0].kind, findings[0].layer) == (kind, layer)
    assert {finding.layer for finding in findings} <= {layer, None}
    for word in (f"Layer {layer}", findings[0].config_field or "", *words):
        assert word in findings[0].message


@FIRST_MIDDLE_AND_LAST
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_weight_that_is_not_finite(layer, value):
    model = fresh()
    model.model.layers[layer].self_attn.k_proj.weight[3, 5] = value
    assert_located(model, "non_finite_weight", layer, f"model.layers.{layer}.self_attn.k_proj.weight")


def test_a_nan_that_the_batch_never_meets():
    model = fresh()
    model.model.embed_positions.weight[-1] = math.nan
    assert "model.embed_positions.weight holds 64 NaN values" in str(diagnose(model, IDS))


@FIRST_MIDDLE_AND_LAST
@pytest.mark.parametrize("part", ["", "mlp.down_proj", "self_attn.v_proj"])
@pytest.mark.parametrize("factor", [100, 0.01])
def test_scaled_weights(layer, part, factor):
    model = fresh()
    for weight in model.model.layers[layer].get_submodule(part).parameters():
        weight *= factor
    assert_located(model, "weight_scale", layer, part)


@pytest.mark.parametrize("variant", ["default", "llama", "relative", "mixtral"])
def test_each_weight_that_is_all_zeros(variant):
    model = fresh(num_hidden_layers=2, **VARIANTS[variant])
    for name, weight in model.named_parameters():
        if not name.endswith("bias"):
            kept = weight.clone()
            weight.zero_()
            first = diagnose(model, IDS).findings[0]
            assert first.kind == "blank_weight" and f"{name} is all zeros" in first.message
            weight.copy_(kept)


def test_a_matrix_of_one_value():
    model = fresh()
    model.model.layers[2].self_attn.k_proj.weight.fill_(0.01)
    assert_located(model, "blank_weight", 2, "k_proj.weight is 0.01 everywhere")
    assert len(diagnose(model, IDS).findings) == 1


def test_a_model_of_zeros_gets_a_report():
    model = fresh()
    for weight in model.parameters():
        weight.zero_()
    page = render_report(diagnose(model, IDS))
    assert "model.embed_tokens.weight is all zeros" in page and "the last being model.norm.weight" in page


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_scaled_weights_with_few_peers(layers):
    model = fresh(num_hidden_layers=layers)
    model.model.layers[0].mlp.up_proj.weight *= 100
    assert_located(model, "weight_scale", 0)


@FIRST_MIDDLE_AND_LAST
@pytest.mark.parametrize("part", ["", "mlp", "post_attention_layernorm"])
def test_an_output_scaled_by_100(layer, part):
    model = fresh()
    model.model.layers[layer].get_submodule(part).register_forward_hook(lambda module, args, output: output * 100)
    assert_located(model, "exploding_activations", layer)


def test_a_stream_that_vanishes_in_one_layer():
    model = fresh(norm_position="post")
    model.model.layers[2].post_attention_layernorm.weight *= 0.01
    assert_located(model, "vanishing_activations", 2)


@FIRST_MIDDLE_AND_LAST
@pytest.mark.parametrize("fields", [{"hidden_act": "relu"}, {}, {"hidden_act": "relu", "num_experts": 4}])
def test_a_dead_layer(layer, fields):
    model = fresh(**fields)
    mlp = model.model.layers[layer].mlp
    (mlp.experts.up_proj_bias if model.config.num_experts else mlp.up_proj.bias).fill_(-10)
    assert_located(model, "dead_layer", layer)


@FIRST_MIDDLE_AND_LAST
@pytest.mark.parametrize("part", ["", "mlp", "self_attn.q_proj"])
def test_a_detached_layer(layer, part):
    model = fresh()
    module = model.model.layers[layer].get_submodule(part)
    if part.endswith("proj"):  # cut behind the module
        model.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(lambda module, args: args[0].detach())
    else:
        module.register_forward_hook(lambda module, args, output: output.detach())
    assert_located(model, "detached", layer)


@FIRST_MIDDLE_AND_LAST
@pytest.mark.parametrize("favourites", [[5], [1, 6]])
def test_a_collapsed_router(layer, favourites):
    model = fresh(num_experts=8, num_experts_per_tok=len(favourites))
    block = model.model.layers[layer]
    block.post_attention_layernorm.bias.fill_(1)
    block.mlp.gate.weight[favourites] += 0.02
    assert_located(model, "collapsed_router", layer, str(favourites))


def test_saturated_attention():
    model = fresh(qk_norm=True)
    model.model.layers[1].self_attn.q_norm.weight *= 50
    assert_located(model, "saturated_attention", 1)


def test_an_overflow_in_float16():
    model = fresh().half()
    model.model.layers[2].mlp.up_proj.bias.fill_(60_000)
    model.model.layers[2].mlp.down_proj.weight.abs_()
    assert_located(model, "non_finite_output", 2, "mlp.down_proj", "infinite")


@pytest.mark.parametrize(("factor", "kind"), [(1e8, "large_gradient"), (math.inf, "non_finite_gradient")])
def test_a_gradient_that_jumps(factor, kind):
    model = fresh()
    model.model.layers[2].mlp.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * factor,))
    assert (kind, 2) in [(finding.kind, finding.layer) for finding in diagnose(model, IDS).findings]


def test_trends_with_depth():
    def kinds(model):
        return {finding.kind for finding in diagnose(model, IDS).findings}

    assert {"exploding_gradients", "high_loss"} <= kinds(fresh(num_hidden_layers=24, initializer_range=1.0))
    assert "vanishing_activations" in kinds(fresh(initializer_range=1e-5))
    growing, fading = fresh(num_hidden_layers=8), fresh(num_hidden_layers=8)
    for grows, fades in zip(growing.model.layers, fading.model.layers, strict=True):
        grows.register_forward_hook(lambda module, args, output: 3 * output)
        fades.register_forward_hook(lambda module, args, output: output.lerp(output.detach(), 0.7))
    assert "exploding_activations" in kinds(growing)
    assert kinds(fading) == {"vanishing_gradients"}


def test_a_tied_head_that_predicts_its_input():
    fields = {"hidden_size": 1024, "num_hidden_layers": 1, "intermediate_size": 64, "init_method": "orthogonal"}
    fields |= {"head_dim": 8, "vocab_size": 1000}
    (finding,) = diagnose(fresh(**fields), IDS).findings
    assert (finding.kind, finding.config_field) == ("high_loss", "tie_word_embeddings")
    assert diagnose(fresh(**fields, tie_word_embeddings=False), IDS).healthy


@pytest.mark.parametrize(
    "fields",
    [*VARIANTS.values(), *({"init_method": name} for name in METHODS), {"num_experts": 2}, {"residual_scale": 0.1}],
)
def test_fresh_models_raise_no_alarm(fields):
    assert diagnose(fresh(**{"num_hidden_layers": 2 if "layer_types" in fields else 6, **fields}), IDS).findings == []


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["tiny", "124m", "350m", "1.3b"])
def test_fresh_presets_raise_no_alarm(preset):
    (diagnosis,) = diagnose_each({preset: GPT2BConfig.from_preset(preset)}, dtype="bfloat16").values()
    assert diagnosis.findings == [] and 0 < diagnosis.loss - diagnosis.uniform_loss + 0.1 < 0.7


@pytest.mark.slow
def test_2b_is_healthy_and_fits(tmp_path):
    script = (
        "import gpt2b_cli, sys, torch\n"
        "status = gpt2b_cli.main(['diagnose', '--preset', '2b', '--device', 'cpu', '--output', sys.argv[1]])\n"
        "from modeling_gpt2b.training.memory import peak_memory; "
        "print(status, peak_memory(torch.device('cpu')) // 1024)"
    )
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "2b.html"], capture_output=True, check=True)
    status, kibibytes = map(int, printed.stdout.split()[-2:])
    assert status == 0 and kibibytes < 14 * 2**20 and (tmp_path / "2b.html").stat().st_size < 5e6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_trained_models_raise_no_alarm_until_a_fault_is_planted(name, tmp_path):
    convert(name, tmp_path, verify=False)
    assert diagnose_each({name: tmp_path})[name].findings == []
    model, tokenizer = load_model(tmp_path, "float32").requires_grad_(False), load_tokenizer(tmp_path)
    for batch in ("Hello, world.", "def add(a, b):\n    return a + b\n" * 6, random_ids(1, 64) * 400):
        assert diagnose(model, batch, tokenizer).findings == []
    model.model.layers[7].mlp.down_proj.weight *= 100
    assert_located(model, "weight_scale", 7)
