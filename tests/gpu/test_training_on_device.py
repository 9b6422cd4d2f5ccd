"""Losses and gradients on the GPU against eager attention in float32 on the CPU. Without a GPU this is a dry run."""

import copy
import importlib.util

import pytest
import torch
from helpers import DEVICE, VARIANTS, assert_near, cache_of, gradients, packed, padded, random_ids, tiny_model
from torch._dynamo.utils import counters
from transformers import Trainer, TrainingArguments

from modeling_gpt2b import GPT2BModel, backends, gpu_attention, gpu_training, modeling_gpt2b, tiled_attention
from modeling_gpt2b.gpu_fp8 import enable_fp8

ROWS = [random_ids(1, length, seed=length)[0] for length in (150, 30, 71)]
BATCHES = {"plain": {"input_ids": random_ids(2, 96)}, "left": padded(ROWS, "left"), "packed": packed(ROWS)}
FLASH = ["flash_attention_2"] if DEVICE == "cuda" and importlib.util.find_spec("flash_attn") else []


def on_device(batch):
    return {name: value.to(DEVICE) for name, value in batch.items()}


def check_gradients(name, layout, dtype, backend="sdpa", prepare=None):
    # In half precision a near-tie in a router picks another expert, so there every expert is used.
    options = {**VARIANTS[name], "num_experts_per_tok": 2 if dtype == torch.float32 else 4}
    batch = BATCHES[layout] | {"labels": BATCHES[layout]["input_ids"]}
    expected = gradients(tiny_model(attn_implementation="eager", **options), **batch)
    model = tiny_model(attn_implementation=backend, router_aux_loss_coef=0.0, **options).to(DEVICE).train()
    if prepare:
        prepare(model)
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        loss = model(**on_device(batch)).loss
    (loss * 256).backward()
    assert_near(loss, expected["loss"], dtype)
    # ReLU's gradient jumps where rounding flips a sign.
    loosest = torch.bfloat16 if name == "relative" and dtype == torch.float16 else dtype
    for parameter_name, parameter in model.named_parameters():
        if not parameter_name.endswith("k_proj.bias"):  # without RoPE its gradient is only rounding error
            assert_near(parameter.grad / 256, expected[parameter_name], loosest, parameter_name, slack=3)


@pytest.fixture
def compiles(monkeypatch):
    assert gpu_training.can_compile(torch.device(DEVICE, 0))  # before counting, since its self-check compiles
    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(gpu_training, "SMALLEST_COMPILED", 0)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("layout", BATCHES)
@pytest.mark.parametrize("backend", ["sdpa", *FLASH])
def test_bfloat16_gradients(name, layout, backend):
    check_gradients(name, layout, torch.bfloat16, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_other_precisions(name, dtype, backend):
    check_gradients(name, "left", dtype, backend)


@pytest.mark.gpu
@pytest.mark.usefixtures("compiles")
@pytest.mark.parametrize(
    ("name", "layout"),
    [("default", "plain"), ("default", "left"), ("llama", "packed"), ("sliding", "plain"), ("mixtral", "plain")],
)
def test_blocks_compile_once_without_a_break(name, layout):
    check_gradients(name, layout, torch.bfloat16)
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == len(set(tiny_model(**VARIANTS[name]).config.layer_types))


@pytest.mark.gpu
@pytest.mark.usefixtures("compiles")
@pytest.mark.parametrize(("name", "whole"), [("alibi", False), ("relative", True), ("sparse", True)])
def test_flex_attention_takes_biases_and_sparse_patterns(name, whole, monkeypatch):
    """Users do not get this path until this test has passed."""
    monkeypatch.setattr(gpu_attention, "FEWEST_FLEX_QUERIES", 16)
    monkeypatch.setattr(gpu_training, "SMALLEST_COMPILED", 0 if whole else 2**30)
    monkeypatch.setattr(backends, "sdpa_attention", None)
    check_gradients(name, "packed" if whole else "left", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.usefixtures("compiles")
@pytest.mark.parametrize("reentrant", [False, True])
def test_compiled_blocks_repeat_their_dropout_under_checkpointing(reentrant):
    dropouts = dict.fromkeys(("attention_dropout", "activation_dropout", "residual_dropout"), 0.2)
    model, results = tiny_model(**dropouts).to(DEVICE).train(), []
    batch = on_device(BATCHES["packed"] | {"labels": BATCHES["packed"]["input_ids"]})
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.bfloat16):
            results.append(gradients(model, **batch)["model.embed_tokens.weight"])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(results[1], results[0].cpu(), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["left", "packed"])
def test_padding_and_packing_reach_a_flash_kernel(layout):
    model = tiny_model(attention_dropout=0.1).to(DEVICE, torch.bfloat16).train()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**on_device(BATCHES[layout]))
    assert "aten::_flash_attention_forward" in {event.name for event in profile.events()}


@pytest.mark.parametrize("backend", ["sdpa", *FLASH])
@pytest.mark.parametrize("name", ["default", "sliding"])
@pytest.mark.parametrize("layout", ["plain", "left"])
@torch.no_grad()
def test_several_queries_behind_a_cache(backend, name, layout):
    ids = BATCHES[layout]["input_ids"]
    mask = BATCHES[layout].get("attention_mask", torch.ones_like(ids))
    expected = tiny_model(**VARIANTS[name])(ids, mask).logits[:, -10:]
    model = tiny_model(attn_implementation=backend, **VARIANTS[name]).to(DEVICE, torch.bfloat16)
    ids, mask = ids.to(DEVICE), mask.to(DEVICE)
    cache = cache_of(model(ids[:, :-10], mask[:, :-10]))
    pieces = model(ids[:, -10:-1], mask[:, :-1], past_key_values=cache), model(ids[:, -1:], mask, past_key_values=cache)
    assert_near(torch.cat([piece.logits for piece in pieces], dim=1), expected, torch.bfloat16)


@pytest.mark.parametrize("backend", ["sdpa", *FLASH])
@torch.no_grad()
def test_an_encoder_and_cross_attention(backend):
    def run(device, dtype, backend):
        encoder = tiny_model(GPT2BModel, is_causal=False, attn_implementation=backend).to(device, dtype)
        decoder = tiny_model(add_cross_attention=True, attn_implementation=backend).to(device, dtype)
        ids, mask = (value.to(device) for value in padded(ROWS, "right").values())
        states = encoder(ids, mask).last_hidden_state
        masked = decoder(ids[:, :9], encoder_hidden_states=states, encoder_attention_mask=mask).logits
        return torch.cat((masked, decoder(ids[:1, :9], encoder_hidden_states=states[:1]).logits))

    assert_near(run(DEVICE, torch.bfloat16, backend), run("cpu", torch.float32, "eager"), torch.bfloat16)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_trainer_follows_the_cpu(precision, tmp_path):
    def losses(model, **options):
        data = [{"input_ids": row, "labels": row} for row in random_ids(8, 32)]
        arguments = TrainingArguments(
            tmp_path, max_steps=6, learning_rate=3e-3, logging_steps=1, report_to=[], **options
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])

    model = tiny_model()
    optimizer, ids, expected = torch.optim.AdamW(model.parameters(), weight_decay=0), random_ids(8, 32), []
    actual = losses(copy.deepcopy(model), use_cpu=DEVICE == "cpu", lr_scheduler_type="constant", **{precision: True})
    optimizer.param_groups[0]["lr"] = 3e-3
    for _ in range(6):
        expected.append(gradients(model, input_ids=ids, labels=ids)["loss"])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert_near(actual, torch.stack(expected), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.usefixtures("compiles")
def test_fp8_gradients_point_the_same_way():
    pytest.importorskip("torchao")
    batch = BATCHES["packed"] | {"labels": BATCHES["packed"]["input_ids"]}
    expected, model = gradients(tiny_model(), **batch), tiny_model().to(DEVICE).train()
    enable_fp8(model)
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "Float8Linear"
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = gradients(model, **on_device(batch))
    flat = [torch.cat([grads[name].flatten().cpu() for name in list(expected)[1:]]) for grads in (actual, expected)]
    assert_near(actual["loss"], expected["loss"], torch.bfloat16)
    assert torch.cosine_similarity(*flat, dim=0) > 0.97


@pytest.mark.parametrize("name", ["alibi", "relative", "sparse"])
def test_plain_tiles_serve_long_inputs_without_flex_attention(name, monkeypatch):
    monkeypatch.setattr(tiled_attention, "FEWEST_GPU_SCORES", 0)
    monkeypatch.setattr(tiled_attention, "TILE_QUERIES", 64)
    monkeypatch.setattr(tiled_attention, "cpu_forward_pass", None)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    check_gradients(name, "left", torch.bfloat16)


@pytest.mark.parametrize("name", ["alibi", "relative", "sparse", "sliding"])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_without_compiling(name, monkeypatch):
    def plan(mask, config, hidden, *_):
        mask.plan = gpu_attention._block_mask(mask, len(hidden))

    model, (ids, mask) = tiny_model(**VARIANTS[name]), BATCHES["left"].values()
    expected = model(ids, mask).logits
    monkeypatch.setattr(gpu_attention, "compiled", lambda function: function)
    monkeypatch.setattr(modeling_gpt2b, "plan_attention", plan)
    actual = model.to(DEVICE)(ids.to(DEVICE), mask.to(DEVICE)).logits.cpu()
    assert_near(actual[mask.bool()], expected[mask.bool()])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.float32), ("alibi", torch.bfloat16)], ids=str)
@pytest.mark.parametrize("layout", ["plain", "left"])
def test_grouped_queries_never_take_the_kernel_that_holds_every_score(name, dtype, layout):
    model = tiny_model(**VARIANTS[name] | {"num_key_value_heads": 2}).to(DEVICE, dtype).train()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**on_device(BATCHES[layout]))
    kernels = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
    assert kernels and not any("math" in kernel for kernel in kernels)


@pytest.mark.parametrize("backend", ["sdpa", *FLASH])
@torch.no_grad()
def test_decoding_behind_a_packed_cache_with_grouped_queries(backend):
    expected = tiny_model(**VARIANTS["llama"])(ROWS[-1][None]).logits[:, -1:]
    model = tiny_model(attn_implementation=backend, **VARIANTS["llama"]).to(DEVICE, torch.bfloat16)
    ids, positions = on_device(BATCHES["packed"]).values()
    cache = cache_of(model(ids[:, :-1], position_ids=positions[:, :-1]))
    actual = model(ids[:, -1:], position_ids=positions[:, -1:], past_key_values=cache).logits
    assert_near(actual, expected, torch.bfloat16)
