import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import VARIANTS, assert_close, gradients, random_ids, tiny_model

from modeling_gpt2b.training import compression, optimizers
from modeling_gpt2b.training.optimizers import CompactAdamW
from modeling_gpt2b.training.weights import load_base

ADAM = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def descend(make_optimizer, dtype=torch.float32, device="cpu", steps=50):
    """How far noisy gradients, of sizes from 1e-7 to 1, move weights that start at 1."""
    draw = torch.Generator().manual_seed(0)
    weight = torch.nn.Parameter(torch.ones(20_003, dtype=dtype, device=device))
    optimizer = make_optimizer([{"params": [weight], "weight_decay": 0.1}])
    sizes, pull = torch.logspace(-7, 0, len(weight)), torch.randn(len(weight), generator=draw)
    for _ in range(steps):
        weight.grad = (sizes * (pull + torch.randn(len(weight), generator=draw))).to(device, dtype)
        optimizer.step()
    return weight.detach().float().cpu() - 1, optimizer.state[weight]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("bits", "dtype", "noise"), [(32, torch.float32, 1e-4), (8, torch.float32, 0.12), (8, torch.bfloat16, 0.5)]
)
@pytest.mark.parametrize("beta2", [0.95, 0.999])
def test_compact_adamw_follows_adamw_without_bias(device, bits, dtype, noise, beta2):
    options = ADAM | {"betas": (0.9, beta2)}
    exact, _ = descend(lambda groups: torch.optim.AdamW(groups, **options))
    moved, state = descend(lambda groups: CompactAdamW(groups, bits=bits, **options), dtype, device)
    assert (moved @ exact) / (exact @ exact) == pytest.approx(1, abs=0.02)
    assert (moved - exact).norm() < noise * exact.norm()
    assert state["mean"].element_size() == state["spread"].element_size() == bits // 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_optimizers_kernel_matches_its_reference(monkeypatch, dtype):
    kernel = descend(lambda groups: CompactAdamW(groups, **ADAM), dtype, steps=3)
    monkeypatch.setattr(optimizers, "adamw_8bit", None)
    monkeypatch.setattr(optimizers, "CHUNK", 7000)
    reference = descend(lambda groups: CompactAdamW(groups, **ADAM), dtype, steps=3)
    assert ((kernel[0] - reference[0]).abs() > 1e-6).float().mean() < 1e-3  # a few round the other way
    assert all((kernel[1][name] != reference[1][name]).float().mean() < 1e-3 for name in ("mean", "spread"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compression_matches_its_reference_and_keeps_each_groups_precision(device, dtype):
    torch.manual_seed(0)
    groups = (torch.randn(99, 32) * torch.logspace(-9, 4, 99)[:, None]).to(dtype)
    groups[0] = 0
    restored = compression.expand(*compression.compress(groups.to(device)), dtype).cpu()
    assert ((restored - groups).abs() <= groups.abs().amax(dim=1, keepdim=True) / 100).all()
    if device == "cpu":
        assert_close(restored, compression.expand_reference(*compression.compress_reference(groups), dtype), 0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_compressed_activations_give_the_same_loss_and_nearly_the_same_gradients(variant):
    model, ids = tiny_model(**VARIANTS[variant]).train(), random_ids(2, 32)
    exact = gradients(model, input_ids=ids, labels=ids)
    with compression.compressed_activations(model.model):
        close = gradients(model, input_ids=ids, labels=ids)
    assert close.pop("loss") == exact.pop("loss")
    exact, close = (torch.cat([grad.flatten() for grad in each.values()]) for each in (exact, close))
    error = 0.1 if model.config.hidden_act == "relu" else 0.03  # ReLU's smallest outputs round to 0, and pass nothing
    assert 0 < (close - exact).norm() < error * exact.norm()


def test_compressed_activations_take_little_more_than_half_of_bf16s_bytes(monkeypatch):
    model, ids, pack = tiny_model().bfloat16().train(), random_ids(4, 96), compression._Packer.pack
    weights = {weight.data_ptr() for weight in model.parameters()}

    def saved_bytes(pack):
        held = {}

        def counting(packer, tensor):
            saved = pack(packer, tensor)
            for part in saved[:2] if isinstance(saved, tuple) else [saved]:
                held[part.untyped_storage().data_ptr()] = part.untyped_storage()
            return saved

        monkeypatch.setattr(compression._Packer, "pack", counting)
        with compression.compressed_activations(model.model):
            model(ids, labels=ids)
        return sum(storage.nbytes() for address, storage in held.items() if address not in weights)

    assert saved_bytes(pack) < 0.6 * saved_bytes(lambda _, tensor: tensor.detach())


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_an_fp32_base_is_read_into_bf16_piece_by_piece(tmp_path, shard_size):
    model = tiny_model()
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    loaded = load_base(str(tmp_path), model.config.from_pretrained(tmp_path), torch.bfloat16)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_close(loaded.state_dict(), model.bfloat16().state_dict(), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["--offload", "--low-memory", "--compress-activations", "--fp16", "--fp8"])
def test_each_setting_trains_and_resumes_on_a_gpu(tmp_path, command, flag):
    words = command(tmp_path, flag, "--ema", "--max-steps", 20, "--learning-rate", 3e-3, "--save-steps", 10)
    first = in_a_process(words)
    assert first["eval_perplexity"] < 0.7 * first["eval_perplexity_before"]
    (tmp_path / "checkpoint-20").rename(tmp_path / "set-aside")
    assert in_a_process(words)["eval_loss"] == pytest.approx(first["eval_loss"], rel=0.01)


def test_the_peak_memory_is_the_runs_own_and_not_its_parents(tmp_path, command):
    torch.ones(2**29)  # 2 GiB
    assert in_a_process(command(tmp_path, "--max-steps", 1, "--use-cpu"))["peak_memory_gib"] < 2


def in_a_process(words):
    done = subprocess.run(
        [sys.executable, "-m", "gpt2b_cli", *words],
        capture_output=True,
        text=True,
        env=os.environ | {"GPT2B_DEBUG": "1"},
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "limit"), [([], 16), (["--lora"], 7)], ids=["full", "lora"])
def test_the_2b_shape_trains_in_the_memory_that_inspect_predicts(tmp_path, command, gpt2b, flags, limit):
    setting = ["--preset", "2b", "--set", "vocab_size=50257", "--max-length", "512", "--low-memory", *flags]
    setting += ["--per-device-train-batch-size", "1"]
    results = in_a_process(
        command(tmp_path, *setting, "--max-steps", 4, "--learning-rate", 5e-5, "--save-strategy", "no", "--held-out", 0)
    )
    losses = [entry["loss"] for entry in json.loads((tmp_path / "training_results.json").read_text())["log"][:4]]
    (tmp_path / "model.safetensors").unlink()
    assert results["peak_memory_gib"] <= limit
    if not flags:  # four such steps of an adapter move the loss less than the batches differ
        assert losses[3] < losses[0]
    predicted = gpt2b(["inspect", *setting, "--json"])["gib_to_train"]["peak"]
    assert predicted == pytest.approx(results["peak_memory_gib"], rel=0.2)
