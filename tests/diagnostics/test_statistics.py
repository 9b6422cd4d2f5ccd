"""The figures against values computed directly, and the model's state afterwards."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from checkpoints import TEXT, loaded, our_model, saved, small_tokenizer, stock_model
from helpers import VARIANTS, VOCAB, packed, padded, random_ids, stock_twin, tiny_config, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from pytest import approx

from modeling_gpt2b import GPT2BForCausalLM, GPT2BForSequenceClassification, GPT2BForTokenClassification, GPT2BModel
from modeling_gpt2b.diagnostics import diagnose
from modeling_gpt2b.diagnostics.summaries import summarize
from modeling_gpt2b.initialization import METHODS
from modeling_gpt2b.quantization import GPT2BQuantizationConfig

IDS = random_ids(2, 20)


def assert_describes(summary, tensor, tolerance=1e-3):
    values = tensor.detach().double().numpy()
    assert summary.std == approx(values.std(), rel=tolerance)
    assert summary.mean == approx(values.mean(), abs=tolerance * values.std())
    assert summary.largest == approx(abs(values).max(), rel=tolerance)


@given(st.integers(0, 99), st.sampled_from([1, 7, 5000, 600_000]), st.integers(-30, 30), st.sampled_from([0, 1, 1000]))
def test_a_summary_is_numpys_at_any_scale(seed, size, exponent, offset):
    values = (torch.randn(size, generator=torch.Generator().manual_seed(seed)) + offset) * 10.0**exponent
    values[::3] *= bool(offset)
    summary = summarize(torch.cat([values, torch.tensor([math.nan, math.inf, -math.inf])]), histogram=True)
    exact, bins = values.double().numpy(), summary.histogram
    assert (summary.nan, summary.inf, sum(bins.counts)) == (1, 2, size)
    assert (summary.std, summary.largest) == approx((exact.std(), abs(exact).max()), rel=1e-4, abs=0)
    assert summary.mean == approx(exact.mean(), rel=0, abs=1e-5 * abs(exact).max())
    assert summary.zeros == approx((exact == 0).mean())
    expected = np.histogram(exact, len(bins.counts), (bins.low, bins.high))[0]
    assert size == 1 or abs(expected - bins.counts).sum() <= 2 + size // 1000  # values on an edge


def test_outputs_and_gradients_are_those_of_stock_gpt2():
    model = tiny_model(num_hidden_layers=3)
    twin, outputs = stock_twin(model), {}
    names = {"transformer.ln_f": "model.norm", "lm_head": "lm_head"}
    parts = {"": "", ".ln_1": ".input_layernorm", ".attn.c_proj": ".self_attn", ".mlp": ".mlp"}
    parts |= {".ln_2": ".post_attention_layernorm", ".mlp.c_fc": ".mlp.up_proj", ".mlp.act": ".mlp.act_fn"}
    names |= {
        f"transformer.h.{i}{theirs}": f"model.layers.{i}{ours}" for i in range(3) for theirs, ours in parts.items()
    }
    for theirs, ours in names.items():
        twin.get_submodule(theirs).register_forward_hook(
            lambda module, args, output, name=ours: outputs.__setitem__(name, output) or output.retain_grad()
        )
    loss = twin(IDS, labels=IDS).loss
    loss.backward()

    diagnosis = diagnose(model, IDS)
    assert (diagnosis.loss, diagnosis.uniform_loss) == approx((loss.item(), math.log(VOCAB)), rel=1e-5)
    assert len(outputs) == 23
    for name, output in outputs.items():
        assert_describes(diagnosis.modules[name].output, output)
        assert_describes(diagnosis.modules[name].gradient, output.grad)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_option(variant):
    model = tiny_model(**VARIANTS[variant])
    diagnosis = diagnose(model, IDS)
    with torch.no_grad():
        direct = model(IDS, output_attentions=True, output_hidden_states=True, output_router_logits=True)
    sizes = [states.square().mean(dim=-1).sqrt().median().item() for states in direct.hidden_states]
    assert diagnosis.layers[0].growth == approx(sizes[1] / sizes[0], rel=1e-4)
    for layer, weights in zip(diagnosis.layers, direct.attentions, strict=True):
        entropy = torch.special.entr(weights).sum(dim=-1).mean(dim=(0, 2))
        assert layer.attention.entropy == approx(entropy.tolist(), abs=1e-4)
        assert layer.attention.uniform_entropy == approx((weights > 0).sum(dim=-1).log().mean().item(), abs=1e-4)
        np.testing.assert_allclose(layer.attention.maps, weights[0], atol=1e-4)
        if model.config.num_experts:
            chosen = direct.router_logits[layer.index].topk(2).indices
            assert layer.expert_load == approx((chosen.flatten().bincount(minlength=4) / IDS.numel()).tolist())
    leaves = (torch.nn.Linear, torch.nn.LayerNorm, torch.nn.RMSNorm)
    assert {name for name, module in model.named_modules() if isinstance(module, leaves)} <= diagnosis.modules.keys()
    assert all(module.gradient.std > 0 for module in diagnosis.modules.values())
    assert list(diagnosis.weights) == [name for name, _ in model.named_parameters()]
    json.dumps(diagnosis.to_dict(), allow_nan=False)


def test_the_largest_logit_is_among_those_that_a_query_sees():
    model, ids = tiny_model(), random_ids(2, 200)  # several pieces of queries
    block = model.model.layers[0]
    with torch.no_grad():
        normed = block.input_layernorm(model(ids, output_hidden_states=True).hidden_states[0])
        query, key = (linear(normed).view(2, 200, 4, 16) for linear in (block.self_attn.q_proj, block.self_attn.k_proj))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / 4
    assert diagnose(model, ids).layers[0].attention.largest_logit == approx(scores.tril().max().item(), rel=1e-4)


@pytest.mark.parametrize("variant", ["default", "alibi", "sparse", "mixtral"])
def test_padding_is_not_counted(variant):
    model, rows = tiny_model(**VARIANTS[variant]), [IDS[0], IDS[1, :7]]
    expected = diagnose(model, packed(rows))
    for side in ("left", "right"):
        actual = diagnose(model, padded(rows, side))
        assert actual.token_count == 27
        assert actual.scalars() == approx(expected.scalars(), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_fresh_weights_have_the_expected_deviation(method):
    torch.manual_seed(0)
    fields = {"init_strategy": "linear_decay", "tie_word_embeddings": False, "num_experts": 8, **VARIANTS["llama"]}
    model = GPT2BForCausalLM(tiny_config(init_method=method, **fields))
    weights = diagnose(model, IDS).weights
    for name, parameter in model.named_parameters():
        assert_describes(weights[name].values, parameter)
        assert weights[name].ratio == (approx(1, abs=0.1) if parameter.ndim > 1 else None)


def test_encoders_classifiers_and_cross_attention():
    encoder = diagnose(tiny_model(GPT2BModel, is_causal=False), IDS)
    assert encoder.loss is None and "no loss" in encoder.no_gradients
    assert encoder.layers[0].attention.uniform_entropy == approx(math.log(20))
    for kind, labels in [(GPT2BForSequenceClassification, IDS[:, 0] % 2), (GPT2BForTokenClassification, IDS % 2)]:
        model, batch = tiny_model(kind), {**padded([IDS[0], IDS[1, :7]], "right"), "labels": labels}
        diagnosis = diagnose(model, batch)
        assert diagnosis.loss == approx(model(**batch).loss.item(), rel=1e-4)
        assert diagnosis.healthy and diagnosis.uniform_loss is None and diagnosis.modules["score"].gradient.std > 0

    model, states = tiny_model(add_cross_attention=True, qk_norm=True), torch.randn(2, 9, 64)
    mask = (torch.arange(9) < torch.tensor([[9], [4]])).long()
    batch = {"input_ids": IDS, "encoder_hidden_states": states, "encoder_attention_mask": mask}
    crossed, weights = diagnose(model, batch), model(**batch, output_attentions=True).cross_attentions[1]
    entropy = torch.special.entr(weights).sum(dim=-1).mean().item()
    assert crossed.layers[1].cross_attention.mean_entropy == approx(entropy, abs=1e-4)
    keys = model.model.layers[1].cross_attn.k_proj(states[mask == 1])
    assert_describes(crossed.modules["model.layers.1.cross_attn.k_proj"].output, keys)
    assert diagnose(model, IDS).healthy  # cross-attention that did not run is not cut off


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_quantized_models_have_everything_but_gradients(format, tmp_path):
    dense = tiny_model()
    quantized = loaded(saved(dense, tmp_path), quantization_config=GPT2BQuantizationConfig(format))
    expected, actual = diagnose(dense, IDS), diagnose(quantized, IDS)
    assert actual.no_gradients == "the model is quantized" and actual.healthy
    assert list(actual.modules) == list(expected.modules) and set(actual.weights) == set(expected.weights)
    for name, module in actual.modules.items():
        assert module.gradient is None and module.output.std == approx(expected.modules[name].output.std, rel=0.1)
    for name, weight in actual.weights.items():
        assert weight.expected_std == expected.weights[name].expected_std
        assert weight.values.std == approx(expected.weights[name].values.std, rel=0.03)


def test_adapters_frozen_weights_half_precision_and_offload(tmp_path):
    model = tiny_model()
    expected = diagnose(model, IDS)
    device_map = {"model.embed_tokens": "cpu", "model.embed_positions": "cpu", "model.layers": "disk"}
    device_map |= {"model.norm": "cpu", "lm_head": "cpu"}
    offloaded = loaded(saved(model, tmp_path / "m"), device_map=device_map, offload_folder=tmp_path / "offload")
    for same in (copy.deepcopy(model).requires_grad_(False), offloaded):
        assert diagnose(same, IDS).scalars() == approx(expected.scalars(), rel=1e-3, abs=1e-6)
    with torch.inference_mode():
        assert diagnose(model, IDS + 0).scalars() == expected.scalars()
    for dtype in (torch.bfloat16, torch.float16):
        halved = diagnose(copy.deepcopy(model).to(dtype), IDS).modules["model.layers.0.mlp"]
        assert halved.gradient.std == approx(expected.modules["model.layers.0.mlp"].gradient.std, rel=0.05)

    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    actual = diagnose(adapted, IDS)
    merged = diagnose(adapted.merge_and_unload(), IDS)
    assert actual.loss == approx(merged.loss, rel=1e-4) and actual.loss != approx(expected.loss, rel=1e-4)
    for name, module in merged.modules.items():
        assert actual.modules[name].gradient.std == approx(module.gradient.std, rel=1e-3)
    assert set(expected.weights) < set(actual.weights)


def snapshot(model):
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_forward_hooks_with_kwargs")
    return (
        [(module.training, [list(getattr(module, kind)) for kind in hooks]) for module in model.modules()],
        [(p.requires_grad, p.tolist(), None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        torch.get_rng_state().tolist(),
        (torch.is_grad_enabled(), model.config.to_dict()),
    )


@pytest.mark.parametrize("failure", [None, "forward", "backward"])
def test_the_model_is_left_as_found(failure):
    model = tiny_model(residual_dropout=0.5, survival_prob=0.5).train()
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.eval()
    model.model.norm.requires_grad_(False)
    model.lm_head.weight.grad = torch.randn_like(model.lm_head.weight)

    def interrupt(*_):
        raise KeyboardInterrupt

    def users_hook(module, args, output):
        torch.rand(3)
        if failure == "forward":
            interrupt()
        if failure == "backward":
            output.register_hook(interrupt)

    model.model.layers[1].mlp.register_forward_hook(users_hook)
    before = snapshot(model)
    if failure:
        with pytest.raises(KeyboardInterrupt):
            diagnose(model, IDS)
    else:
        assert diagnose(model, IDS) == diagnose(model, IDS)  # so neither dropout nor skipping was on
    assert snapshot(model) == before


def test_text_is_tokenized_and_labels_the_maps():
    model, tokenizer = our_model(), small_tokenizer()
    diagnosis = diagnose(model, ["the dog", TEXT], tokenizer)
    assert "".join(diagnosis.tokens) == "the dog"
    assert diagnosis.layers[0].attention.maps.shape[1:] == (len(diagnosis.tokens),) * 2
    assert diagnosis.token_count == sum(map(len, tokenizer(["the dog", TEXT])["input_ids"]))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ("text", "needs a tokenizer"),
        ({"ids": IDS}, "needs `input_ids`"),
        (IDS[:, :0], "empty"),
        ([], "empty"),
        (IDS[:, :1], "no token to predict"),
        ({"input_ids": IDS, "labels": IDS * 0 - 100}, "no token to predict"),
        ({"input_ids": IDS, "attention_mask": IDS * 0}, "all padding"),
        ({"input_ids": IDS, "attention_mask": IDS[:, :3]}, "attention_mask"),
        (IDS + VOCAB, "outside the vocabulary"),
        (IDS.float(), "must be integers"),
        (random_ids(1, 300), "300 positions"),
    ],
)
def test_bad_batches_are_named(batch, message):
    with pytest.raises(ValueError, match=message):
        diagnose(tiny_model(), batch)


def test_another_family_is_sent_to_convert():
    with pytest.raises(TypeError, match="gpt2b convert"):
        diagnose(stock_model("gpt2"), IDS)
