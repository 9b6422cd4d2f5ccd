"""What any release has stored opens in this one. If a test here fails, mend the code, and never the samples."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from formats.write import RUNS, train
from helpers import assert_close, assert_near
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from modeling_gpt2b import provenance, quantization_formats
from modeling_gpt2b.quantization import FORMATS
from modeling_gpt2b.training import checkpoints

HERE = Path(__file__).parent
SAMPLES = sorted(path.parent.relative_to(HERE).as_posix() for path in HERE.glob("*/*/config.json"))
TRAINING = [sample for sample in SAMPLES if (HERE / sample / checkpoints.MANIFEST).exists()]


def expected(sample):
    return load_file(HERE / f"{sample}.expected.safetensors")


@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if sample not in TRAINING])
def test_a_model_gives_its_stored_logits(sample):
    model, stored = AutoModelForCausalLM.from_pretrained(HERE / sample), expected(sample)
    assert_close(model(stored["input_ids"]).logits, stored["logits"])
    with torch.no_grad():  # by the kernels, where there are any. Those for integers round the activations too.
        slack = 500 if hasattr(model, "hf_quantizer") else 1
        assert_near(model(stored["input_ids"]).logits, stored["logits"], slack=slack)


@pytest.mark.parametrize("sample", TRAINING)
def test_a_run_resumes_to_its_stored_weights_and_average(sample, tmp_path):
    shutil.copytree(HERE / sample, tmp_path / "checkpoint-2")
    assert_close(train(tmp_path, **RUNS[Path(sample).name]), expected(sample), 1e-3 if "8-bit" in sample else 1e-4)


def test_each_format_that_this_release_writes_has_a_sample():
    configs = [json.loads((HERE / sample / "config.json").read_text()) for sample in SAMPLES]
    manifests = [json.loads((HERE / sample / checkpoints.MANIFEST).read_text()) for sample in TRAINING]
    quantized = [config["quantization_config"] for config in configs if "quantization_config" in config]
    newest = {each["format"] for each in quantized if each["format_version"] == quantization_formats.FORMAT_VERSION}
    assert newest == set(FORMATS)
    assert provenance.FORMAT_VERSION in [config["provenance"]["version"] for config in configs]
    assert checkpoints.FORMAT_VERSION in [manifest["version"] for manifest in manifests]


@pytest.mark.parametrize(
    ("sample", "file", "key", "named"),
    [
        ("1/plain", "config.json", "version", "This model"),
        ("1/int4", "config.json", "format_version", "This model's quantization"),
        ("1/training", "checkpoint.json", "version", "checkpoint-2"),
    ],
)
def test_a_later_format_is_refused_by_name(sample, file, key, named, tmp_path):
    folder = shutil.copytree(HERE / sample, tmp_path / "checkpoint-2")
    (folder / file).write_text((folder / file).read_text().replace(f'"{key}": 1', f'"{key}": 99, "more": 0'))
    with pytest.raises(ValueError, match=f"{named} is in format 99.*Upgrade gpt2b"):
        train(tmp_path) if sample in TRAINING else AutoModelForCausalLM.from_pretrained(folder)
