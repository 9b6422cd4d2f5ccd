"""Quantized formats and models: what is stored, what loads, and what they compute."""

import json
import os
import subprocess
import sys

import gguf
import pytest
import torch
from helpers import VARIANTS, assert_close, random_ids, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from modeling_gpt2b import GPT2BQuantizationConfig
from modeling_gpt2b.kernel_inputs import Projection
from modeling_gpt2b.quantization import FORMATS, quantize_tensor
from modeling_gpt2b.quantization_formats import BITS, dequantize_weight, quantize_weight


def round_trip(dense, format):
    weight, scales = quantize_weight(dense, format)
    return dequantize_weight(Projection(weight, None, scales, format, len(dense)), dense.shape[1], torch.float32)


def quantized(folder, format, dtype=torch.float32, **overrides):
    tiny_model(**overrides).save_pretrained(folder / "dense")
    config = GPT2BQuantizationConfig(format)
    return AutoModelForCausalLM.from_pretrained(folder / "dense", quantization_config=config, dtype=dtype)


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("format", BITS)
def test_version_1_layout_is_as_documented(format):
    torch.manual_seed(0)
    bits = BITS[format]
    weight = torch.randint(-(2**31), 2**31, (2, 3, bits, 16), dtype=torch.int32)
    scales = torch.randn(2, 3, 16).half()

    def value(row, column):
        words = weight[row // 16, column // 32, :, row % 16].tolist()
        quad, byte = divmod(column % 32, 4)
        pieces = [word >> 8 * byte & 255 for word in words]
        if bits == 8:
            code = pieces[quad]
        elif bits == 4:
            code = pieces[quad // 2] >> 4 * (quad % 2) & 15
        else:
            three = pieces[3 * (quad // 4) :][:3]
            code = three[quad % 4] & 63 if quad % 4 < 3 else sum(p >> 6 << 2 * i for i, p in enumerate(three))
        return (code - 2 ** (bits - 1)) * scales[row // 16, column // 32, row % 16].item()

    expected = torch.tensor([[value(row, column) for column in range(70)] for row in range(20)])
    assert_close(dequantize_weight(Projection(weight, None, scales, format, 20), 70, torch.float32), expected, 1e-6)


@given(st.sampled_from([*BITS, "fp8"]), st.integers(1, 70), st.integers(1, 100), st.sampled_from([0, 0.01, 1, 300]))
def test_rounding_error_is_within_a_step(format, rows, width, size):
    dense = torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)) * size
    step = dense.abs().max() / 2 ** (BITS.get(format, 5) - 1)
    assert (round_trip(dense, format) - dense).abs().max() <= 1.5 * step


def test_int4_rounds_better_than_q4_0_in_as_many_bytes():
    torch.manual_seed(0)
    dense, kind = torch.randn(600, 512), gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.quantize(dense.numpy(), kind)
    assert sum(part.nbytes for part in quantize_weight(dense, "int4")) == theirs.nbytes * 608 // 600
    assert relative_error(round_trip(dense, "int4"), dense) < 0.96 * relative_error(
        torch.tensor(gguf.dequantize(theirs, kind)), dense
    )


@pytest.mark.parametrize("format", FORMATS)
# Every expert is chosen, since rounding could flip a close choice.
@pytest.mark.parametrize("fields", [{}, VARIANTS["llama"], VARIANTS["mixtral"] | {"num_experts": 2}])
def test_quantized_model_is_near_the_dense_one_and_reloads_exactly(tmp_path, format, fields):
    model, ids = quantized(tmp_path, format, **fields), random_ids(2, 9)
    model.save_pretrained(tmp_path / "small")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    with torch.no_grad():
        logits = model(ids).logits
        assert torch.equal(reloaded(ids).logits, logits)
        assert relative_error(logits, tiny_model(**fields)(ids).logits) < (0.04 if format == "int8" else 0.3)
    assert (reloaded.lm_head.weight is reloaded.model.embed_tokens.weight) == model.config.tie_word_embeddings
    # With gradients on, the reference runs in place of the kernels.
    reference = reloaded(ids).logits
    assert relative_error(logits, reference) < 0.03
    assert_close(reloaded.dequantize()(ids).logits, reference)


@pytest.mark.slow
def test_a_quantized_checkpoint_generates_as_remote_code(tmp_path):
    model, ids = quantized(tmp_path, "int4"), random_ids(1, 6)
    model.save_pretrained(tmp_path / "small")
    script = f"""
import sys, torch
sys.modules["modeling_gpt2b"] = None
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("small", trust_remote_code=True)
print(model.generate(torch.tensor({ids.tolist()}), max_new_tokens=9).tolist())
"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.splitlines()[-1] == str(model.generate(ids, max_new_tokens=9).tolist())


def test_tensor_by_tensor_gives_the_saved_checkpoint(tmp_path):
    quantized(tmp_path, "int4").save_pretrained(tmp_path / "small")
    expected = {}
    for name, tensor in load_file(tmp_path / "dense/model.safetensors").items():
        expected |= quantize_tensor(name, tensor, "int4")
    torch.testing.assert_close(load_file(tmp_path / "small/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_casting_the_model_leaves_the_quantized_weights(tmp_path, format):
    model, ids = quantized(tmp_path, format), random_ids(1, 6)
    model.save_pretrained(tmp_path / "small")
    with torch.no_grad():
        expected = model(ids).logits
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "small", dtype=torch.bfloat16)(ids).logits
        assert torch.equal(model.to(torch.bfloat16)(ids).logits, loaded)
    assert loaded.dtype == torch.bfloat16 and relative_error(loaded, expected) < 0.05


def test_a_head_with_nearly_constant_columns_keeps_its_precision():
    from modeling_gpt2b.quantization_layers import QuantizedHead

    torch.manual_seed(0)
    dense, x = torch.nn.Linear(64, 300, bias=False).requires_grad_(False), torch.randn(4, 64)
    dense.weight[:, 5], x[:, 5] = 0.2 + 1e-3 * torch.randn(300), 200
    head = QuantizedHead(dense, "int8")
    head.hold(head.quantize(dense.weight, "int8"))
    with torch.no_grad():
        assert (head(x) - dense(x)).abs().max() < 0.03


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification])
def test_other_classes_load_a_quantized_checkpoint(tmp_path, auto):
    model, ids = quantized(tmp_path, "int4"), random_ids(1, 6)
    model.save_pretrained(tmp_path / "small")
    other = auto.from_pretrained(tmp_path / "small")
    assert torch.equal(other.base_model(ids)[0], model.model(ids)[0])


def test_a_quantized_checkpoint_runs_offloaded(tmp_path):
    model, ids = quantized(tmp_path, "int8"), random_ids(1, 6)
    model.save_pretrained(tmp_path / "small")
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.embed_positions", "model.layers.0", "model.norm", "lm_head"], "cpu"
    )
    offloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "small", device_map=places, offload_folder=tmp_path)
    assert_close(offloaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize(("format", "dora"), [("int4", False), ("fp8", False), ("int8", True)])
def test_lora_trains_as_on_the_dequantized_model_and_reloads(tmp_path, format, dora):
    ids, gradients = random_ids(2, 8), []
    for base in (quantized(tmp_path, format).dequantize(), quantized(tmp_path, format)):
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, use_dora=dora)).train()
        model(ids, labels=ids).loss.backward()
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
    assert len(gradients[0]) == (36 if dora else 24)
    assert_close(*gradients)
    model.eval().save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(quantized(tmp_path, format), tmp_path / "adapter")
    options = {"max_new_tokens": 12, "do_sample": False}
    assert torch.equal(reloaded.generate(ids, **options), model.generate(ids, **options))
    for safe_merge in (False, True):
        with pytest.raises(ValueError, match=r"cannot be merged.*dequantize"):
            reloaded.merge_and_unload(safe_merge=safe_merge)


def test_bad_requests_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"'int3'.*int8, int4, fp8"):
        GPT2BQuantizationConfig("int3")
    for format in FORMATS:
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj\.weight.*NaN"):
            quantize_tensor("model.layers.0.mlp.up_proj.weight", torch.tensor([[1, torch.nan]]), format)
    quantized(tmp_path, "int8").save_pretrained(tmp_path / "small")
    path = tmp_path / "small/config.json"
    config = json.loads(path.read_text())
    assert config["quantization_config"] == {"quant_method": "gpt2b", "format": "int8", "format_version": 1}
    config["quantization_config"]["format_version"] = 2
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match="Upgrade"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "small")
