"""The model against stock GPT-2, and against a plain decoder written from the description of each option."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import SPARSE, assert_close, gradients, padded, random_ids, stock_tensors, stock_twin, tiny_model
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor
from transformers.models.t5.modeling_t5 import T5Attention

from modeling_gpt2b import GPT2BModel, router_statistics

IDS = random_ids(2, 20)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_the_default_decoder_is_stock_gpt2(backend):
    model = tiny_model(attn_implementation=backend)
    stock = stock_twin(model)
    stock.set_attn_implementation("eager")
    ours, theirs = (each(IDS, output_hidden_states=True, output_attentions=True) for each in (model, stock))
    for name in ("logits", "hidden_states", "attentions"):
        assert_close(ours[name], theirs[name])
    ours, theirs = (gradients(each.train(), input_ids=IDS, labels=IDS) for each in (model, stock))
    assert_close(stock_tensors(ours) | {"loss": ours["loss"]}, theirs)


def sees(config, kind, q, k):
    window, block = config.sliding_window, config.attention_block_size
    return (k <= q or not config.is_causal) and {
        "full_attention": True,
        "sliding_attention": q - k < window,
        "block_sparse_attention": k // block in (q // block, q // block - 1) or k < config.num_global_tokens,
        "axial_attention": q // block == k // block or q % block == k % block,
    }[kind]


def reference(model, ids, encoder_states=None, branch_scale=1.0):
    config, length, width = model.config, len(ids), model.config.hidden_size
    scheme, heads, steps = config.position_embedding_type, config.num_attention_heads, torch.arange(len(ids))
    h, bias = model.embed_tokens(ids), torch.zeros(length, length)
    if scheme == "learned":
        h = h + model.embed_positions.weight[:length]
    elif scheme == "sinusoidal":
        wave = [
            [(math.sin, math.cos)[i % 2](p / 10000 ** ((i - i % 2) / width)) for i in range(width)]
            for p in range(length)
        ]
        h = h * math.sqrt(width) + torch.tensor(wave)
    elif scheme == "alibi":
        bias = build_mpt_alibi_tensor(heads, 2)[..., :1] * (steps - steps[:, None]).abs()
    elif scheme == "relative":
        buckets = T5Attention._relative_position_bucket(steps - steps[:, None], bidirectional=not config.is_causal)
        bias = model.relative_bias(buckets).permute(2, 0, 1)

    def attention(layer, x, source, added):
        parts = layer.q_proj(x), layer.k_proj(source), layer.v_proj(source)
        q, k, v = (part.view(len(part), heads, -1).transpose(0, 1) for part in parts)
        return layer.o_proj(((q @ k.mT / math.sqrt(q.shape[-1]) + added).softmax(-1) @ v).transpose(0, 1).flatten(1))

    def mlp(layer, x):
        if config.num_experts is None:
            return layer.down_proj(F.gelu(layer.up_proj(x)))
        e, shares = layer.experts, layer.gate(x).softmax(-1)
        shares = shares * (shares >= shares.topk(config.num_experts_per_tok).values[:, -1:])
        outputs = F.gelu(x @ e.up_proj.mT + e.up_proj_bias[:, None]) @ e.down_proj.mT + e.down_proj_bias[:, None]
        return torch.einsum("te,etw->tw", shares / shares.sum(-1, keepdim=True), outputs)

    def add(h, norm, branch):
        scale = config.residual_scale * branch_scale
        return h + scale * branch(norm(h)) if config.norm_position == "pre" else norm(h + scale * branch(h))

    def block(h, layer, kind):
        seen = torch.tensor([[sees(config, kind, q, k) for k in range(length)] for q in range(length)])
        h = add(h, layer.input_layernorm, lambda x: attention(layer.self_attn, x, x, bias + seen.log()))
        if encoder_states is not None:
            h = add(h, layer.cross_attn_layernorm, lambda x: attention(layer.cross_attn, x, encoder_states, 0))
        return add(h, layer.post_attention_layernorm, lambda x: mlp(layer.mlp, x))

    for layer, kind in zip(model.layers, config.layer_types, strict=True):
        h = block(h, layer, kind)
    return model.norm(h) if config.norm_position == "pre" else h


@pytest.mark.parametrize(
    "options",
    [
        *({"position_embedding_type": scheme} for scheme in ("sinusoidal", "none", "relative")),
        {"position_embedding_type": "alibi", "num_attention_heads": 6, "head_dim": 8},
        *({"position_embedding_type": scheme, "is_causal": False} for scheme in ("learned", "alibi", "relative")),
        *({"layer_types": [f"{kind}_attention"] * 2, **SPARSE} for kind in ("sliding", "block_sparse", "axial")),
        {"norm_position": "post", "residual_scale": 0.7},
        {"residual_scale": 0.7, "survival_prob": 0.5},
        {"num_experts": 5, "num_experts_per_tok": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("grad", [False, True])
def test_options_follow_their_description(options, grad):
    model, ids = tiny_model(GPT2BModel, **options), random_ids(1, 150)
    with torch.set_grad_enabled(grad):
        assert_close(model(ids)[0][0], reference(model, ids[0]))


def test_cross_attention_to_a_narrower_encoder_ignores_its_padding():
    model, states = (
        tiny_model(GPT2BModel, add_cross_attention=True, cross_attention_hidden_size=24),
        torch.randn(2, 7, 24),
    )
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    output = model(IDS, encoder_hidden_states=states, encoder_attention_mask=mask)[0]
    assert_close(output[1], reference(model, IDS[1], states[1, :4]))


def test_stochastic_depth_skips_whole_blocks_and_scales_the_rest():
    model, calls = tiny_model(GPT2BModel, num_hidden_layers=1, survival_prob=0.75).train(), []
    model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    kept, skipped = reference(model, IDS[0], branch_scale=1 / 0.75), reference(model, IDS[0], branch_scale=0.0)
    for _ in range(100):
        before = len(calls)
        output = model(IDS[:1])[0][0]
        assert_close(output, kept if len(calls) > before else skipped)
    assert 60 < len(calls) < 90


def test_a_skipped_block_gets_zero_gradients():
    grads = gradients(tiny_model(survival_prob=1e-9).train(), input_ids=IDS, labels=IDS)
    assert not any(grad.any() for name, grad in grads.items() if ".layers." in name)


def test_the_balance_loss_is_mixtrals_for_each_layer_and_leaves_padding_out():
    model, batch = tiny_model(num_experts=4).train(), padded([IDS[0], IDS[1, :5]], "left")
    output = model(**batch, labels=batch["input_ids"], output_router_logits=True)
    by_layer = [load_balancing_loss_func((layer,), 4, 2, batch["attention_mask"]) for layer in output.router_logits]
    assert_close(output.aux_loss, sum(by_layer) / 2)
    assert_close(output.loss - model.eval()(**batch, labels=batch["input_ids"]).loss, 0.01 * output.aux_loss, 1e-5)
    assert_close(router_statistics(output.router_logits, 2, batch["attention_mask"]).load.sum(1), torch.full((2,), 2.0))


@pytest.mark.parametrize("name", ["embedding_dropout", "attention_dropout", "activation_dropout", "residual_dropout"])
def test_each_dropout_acts_in_training_only(name):
    model, expected = tiny_model(**{name: 0.3}), tiny_model()(IDS).logits
    assert_close(model(IDS).logits, expected)
    assert (model.train()(IDS).logits - expected).abs().max() > 0.05


def test_eager_attention_does_not_overflow_in_float16():
    model = tiny_model(attn_implementation="eager")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 400
            layer.self_attn.k_proj.weight *= 400
    assert model.half()(IDS).logits.isfinite().all()


def test_rounding_the_model_leaves_ropes_frequencies_exact():
    model, far = tiny_model(position_embedding_type="rope").model, torch.tensor([[100_000]])
    expected = model.rotary_emb(far)
    assert_close(model.bfloat16().rotary_emb(far), expected, 0)
