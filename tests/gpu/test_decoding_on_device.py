"""`generate()` on the GPU against one full float32 pass on the CPU. Without a GPU this is a dry run."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import DEVICE, VARIANTS, assert_near, cache_of, padded, random_ids, tiny_model
from transformers import AutoModelForCausalLM, GenerationMixin

from modeling_gpt2b import GPT2BForCausalLM, GPT2BQuantizationConfig, gpu_decoding, moe, ops

ROWS = [random_ids(1, length, seed=length)[0] for length in (9, 4, 7)]
PROMPT = ROWS[0][None].to(DEVICE)
pytestmark = pytest.mark.usefixtures("captures")


def check_generation(model, reference, rows, new=12, dtype=torch.float32, **options):
    batch = {name: value.to(DEVICE) for name, value in padded(rows, "left").items()}
    seen = []
    watch = [lambda ids, scores: (seen.append(scores.clone()), scores)[1]]
    ids = model.generate(**batch, max_new_tokens=new, pad_token_id=0, logits_processor=watch, **options).cpu()
    for row, text, logits in zip(rows, ids, torch.stack(seen, dim=1), strict=True):
        with torch.no_grad():
            assert_near(logits, reference(text[None, -len(row) - new : -1]).logits[0, -new:], dtype)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_option_decodes_as_on_the_cpu(name, dtype, captures):
    # In bfloat16 a near-tie in a router picks another expert, so there every expert is used.
    reference = tiny_model(**VARIANTS[name], num_experts_per_tok=2 if dtype == torch.float32 else 4)
    model = copy.deepcopy(reference).to(DEVICE, dtype)
    check_generation(model, reference, ROWS[:1], dtype=dtype)
    check_generation(model, reference, ROWS, dtype=dtype)
    experts = getattr(model.model.layers[0].mlp, "experts", None)
    assert len(captures) == (2 if experts is None or ops.has_grouped_product(experts.down_proj, dtype) else 0)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_quantized_files_from_the_cpu_decode_the_same(format, tmp_path, captures):
    tiny_model().save_pretrained(tmp_path / "dense")
    quantized = AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=GPT2BQuantizationConfig(format)
    )
    quantized.save_pretrained(tmp_path / "small")
    reference = AutoModelForCausalLM.from_pretrained(tmp_path / "small").dequantize()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "small", device_map=DEVICE, dtype=torch.bfloat16)
    for rows in (ROWS[:1], ROWS):
        check_generation(model, reference, rows, dtype=torch.bfloat16)
    assert len(captures) == 2


def test_the_rehearsal_takes_the_routes_of_the_captured_step(monkeypatch):
    model, readable = tiny_model(num_experts=4).to(DEVICE, torch.bfloat16), []
    monkeypatch.setattr(gpu_decoding, "has_grouped_product", lambda *_: True)
    monkeypatch.setattr(moe, "mix_experts", lambda x, *_: readable.append(ops.can_read(x)))
    model.generate(PROMPT, max_new_tokens=6)
    assert readable[:2] == [True, True] and readable[2:] and not any(readable[2:])  # the prompt's two layers come first


def test_one_graph_serves_every_prompt_length_and_sees_new_weights(captures):
    reference = tiny_model()
    model = copy.deepcopy(reference).to(DEVICE)
    for row in ROWS:
        check_generation(model, reference, [row])
    model.load_state_dict(tiny_model(seed=1).state_dict())
    check_generation(model, tiny_model(seed=1), ROWS[:1])
    assert len(captures) == 1
    model.load_state_dict(tiny_model(seed=2).to(DEVICE).state_dict(), assign=True)
    check_generation(model, tiny_model(seed=2), ROWS[:1])


@pytest.mark.parametrize("name", ["llama", "sliding"])
def test_a_text_that_outgrows_its_graph(name, captures, monkeypatch):
    monkeypatch.setattr(gpu_decoding, "_ROOM", 8)
    reference = tiny_model(**VARIANTS[name])
    check_generation(copy.deepcopy(reference).to(DEVICE), reference, ROWS, new=530)
    assert len(captures) == 2


def test_sampling_stopping_streaming_and_the_cache_match_the_stock_loop(monkeypatch):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    def run():
        torch.manual_seed(0)
        streamer = Streamer()
        options = {"do_sample": True, "max_new_tokens": 60, "eos_token_id": list(range(1, 9)), "pad_token_id": 0}
        output = model.generate(PROMPT.expand(3, -1), **options, streamer=streamer, return_dict_in_generate=True)
        return output.sequences, cache_of(output).layers[1].keys, list(streamer), torch.rand(1, device=DEVICE)

    model = tiny_model().to(DEVICE)
    ours = run()
    monkeypatch.setattr(GPT2BForCausalLM, "_sample", GenerationMixin._sample)
    assert 14 < ours[0].shape[1] < 69
    torch.testing.assert_close(ours, run(), atol=1e-4, rtol=1e-4)


def test_hooks_and_adapters_are_never_bypassed():
    peft = pytest.importorskip("peft")
    base = tiny_model()
    reference = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(init_lora_weights=False)).eval()
    model = copy.deepcopy(reference).to(DEVICE)
    check_generation(model, reference, ROWS[:1])
    with model.disable_adapter():
        check_generation(model, base, ROWS[:1])
    model = copy.deepcopy(base).to(DEVICE)
    check_generation(model, base, ROWS[:1])
    for each in (model, base):
        each.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, inputs, output: output * 2)
    check_generation(model, base, ROWS[:1])


def test_threads_share_a_model():
    model = tiny_model().to(DEVICE)

    def run(row):
        return model.generate(row[None].to(DEVICE), max_new_tokens=20, do_sample=True, top_k=1).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, ROWS * 3)) == [run(row) for row in ROWS] * 3


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_the_stock_loops_give_the_cpu_text(options):
    model, batch = tiny_model(), padded(ROWS, "left")
    expected = model.generate(**batch, max_new_tokens=8, pad_token_id=0, num_beams=options.get("num_beams", 1))
    batch = {name: value.to(DEVICE) for name, value in batch.items()}
    assert torch.equal(model.to(DEVICE).generate(**batch, max_new_tokens=8, pad_token_id=0, **options).cpu(), expected)


@pytest.mark.gpu
def test_decoding_waits_for_the_gpu_only_through_its_stop_event():
    def forbid(ids, scores):
        torch.cuda.set_sync_debug_mode("error" if ids.shape[1] < 20 else "default")
        return scores

    model = tiny_model().to(DEVICE)
    try:
        ids = model.generate(PROMPT, max_new_tokens=16, do_sample=True, eos_token_id=0, logits_processor=[forbid])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ids.shape[1] > 12
