"""Real processes on gloo, started by torchrun and accelerate launch, against the same run in one process."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import VARIANTS as MODEL_VARIANTS
from helpers import assert_close, tiny_model
from transformers import AutoModelForCausalLM

from gpt2b_cli import main
from modeling_gpt2b.configuration_gpt2b import DROPOUTS

WORKER = Path(__file__).with_name("run_commands.py")
CONFIGS = Path(__file__).parents[2] / "examples" / "launch"
LAYOUTS = {"ddp": [], "fsdp": ["--fsdp-size", 2], "tensor": ["--tp-size", 2], "pipeline": ["--pp-size", 2]}
# A key's bias has no true gradient. With Adam's usual epsilon its rounding noise would become whole steps.
COMMON = ["--batch-tokens", 256, "--per-device-train-batch-size", 2, "--adam-epsilon", 1e-6, "--ema", "--save-steps", 3]


def settings(**fields):
    return [word for name, value in fields.items() for word in ("--set", f"{name}={value}")]


STEADY = [*COMMON, *settings(**dict.fromkeys(DROPOUTS, 0)), "--learning-rate", 3e-3]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(folder, commands, processes=2, config=None, worker=WORKER):
    (folder / "commands.json").write_text(json.dumps(commands))
    if config:
        launcher = ["accelerate.commands.launch", "--config_file", config, "--num_processes", str(processes)]
        launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    else:
        launcher = ["torch.distributed.run", f"--nproc-per-node={processes}", "--master-port", free_port()]
    done = subprocess.run(
        [sys.executable, "-m", *launcher, worker, folder / "commands.json"],
        env=os.environ | {"GPT2B_DEBUG": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if "[rank" in line) or done.stderr


def assert_same_run(folder, expected, tolerance=1e-4):
    def outcome(folder):
        log = json.loads((folder / "training_results.json").read_text())["log"]
        figures = [entry[name] for entry in log for name in ("loss", "grad_norm", "eval_loss") if name in entry]
        places = [".", "ema"] + ["checkpoint-6"] * (folder / "checkpoint-6" / "config.json").exists()
        return figures, [AutoModelForCausalLM.from_pretrained(folder / place).state_dict() for place in places]

    assert_close(outcome(folder), outcome(expected), tolerance)


def resumed_from(source, folder):
    shutil.copytree(source / "checkpoint-3", folder / "checkpoint-3")
    return folder


@pytest.fixture(scope="module")
def runs(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    assert main(command(folder / "one", *STEADY, "--use-cpu")) == 0
    commands = [command(folder / name, *STEADY, *flags) for name, flags in LAYOUTS.items()]
    for name, flags in LAYOUTS.items():
        commands.append(command(resumed_from(folder / "one", folder / f"one-then-{name}"), *STEADY, *flags))
    launch(folder, commands)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_processes_give_one_processes_losses_and_weights(runs, layout):
    assert_same_run(runs / layout, runs / "one")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_resumes_on_another_layout(runs, command, gpt2b, layout):
    assert_same_run(runs / f"one-then-{layout}", runs / "one")
    gpt2b(command(resumed_from(runs / layout, runs / f"{layout}-then-one"), *STEADY, "--use-cpu"))
    assert_same_run(runs / f"{layout}-then-one", runs / "one")


VARIANTS = {
    "llama": settings(position_embedding_type="rope", qk_norm=True, gated_mlp=True, num_key_value_heads=2)
    + settings(tie_word_embeddings=False, norm_type="rmsnorm", num_hidden_layers=3),
    "relative": [*settings(position_embedding_type="relative", norm_position="post"), "--gradient-checkpointing"],
    # The balance loss is that of each forward pass's rows, and a pipeline passes one row at a time.
    "experts": [*settings(num_experts=4), "--per-device-train-batch-size", 1],
    "lora": ["--lora"],
    "muon": ["--optim", "muon", "--learning-rate", 1e-4],
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_layout_runs_the_models_options(tmp_path, command, gpt2b, variant):
    flags = [*STEADY, *VARIANTS[variant]]
    layouts = {name: each for name, each in LAYOUTS.items() if variant != "lora" or name in ("ddp", "fsdp")}
    gpt2b(command(tmp_path / "one", *flags, "--use-cpu"))
    commands = [command(tmp_path / name, *flags, *each) for name, each in layouts.items()]
    commands.append(command(resumed_from(tmp_path / "one", tmp_path / "resumed"), *flags, *LAYOUTS["fsdp"]))
    launch(tmp_path, commands)
    for name in [*layouts, "resumed"]:
        assert_same_run(tmp_path / name, tmp_path / "one")


@pytest.mark.slow
def test_experts_stochastic_depth_and_low_memory_do_not_hang(tmp_path, command):
    random = [*settings(num_experts=8, num_experts_per_tok=1, survival_prob=0.5), "--max-length", 4]
    variants = {"random": random, "lean": ["--low-memory"], "bf16": ["--bf16", "--compress-activations"]}
    names = {f"{name}-{variant}": [*LAYOUTS[name], *variants[variant]] for name in LAYOUTS for variant in variants}
    launch(tmp_path, [command(tmp_path / name, "--learning-rate", 3e-3, *flags) for name, flags in names.items()])
    for name in names:
        results = json.loads((tmp_path / name / "training_results.json").read_text())
        assert results["eval_perplexity"] < results["eval_perplexity_before"], name


@pytest.mark.slow
def test_layouts_combine_on_four_processes(tmp_path, command, gpt2b):
    fsdp, tensor, pipeline = (LAYOUTS[name] for name in ("fsdp", "tensor", "pipeline"))
    layouts = {"hybrid": fsdp, "a": fsdp + tensor, "b": fsdp + pipeline, "c": tensor + pipeline, "d": tensor}
    gpt2b(command(tmp_path / "one", *STEADY, "--use-cpu"))
    commands = [command(tmp_path / name, *STEADY, *flags) for name, flags in layouts.items()]
    commands.append(command(resumed_from(tmp_path / "one", tmp_path / "resumed"), *STEADY, *layouts["a"]))
    launch(tmp_path, commands, processes=4)
    for name in [*layouts, "resumed"]:
        assert_same_run(tmp_path / name, tmp_path / "one")


@pytest.mark.slow
def test_more_processes_keep_the_batch_and_the_dropout_of_a_resumed_run(tmp_path, command, gpt2b):
    """Nothing here gives the global batch, so two processes would by themselves double it."""
    flags = ["--gradient-accumulation-steps", 2, "--adam-epsilon", 1e-6, "--ema", "--save-steps", 3]
    gpt2b(command(tmp_path / "one", *flags, "--use-cpu"))
    launch(tmp_path, [command(resumed_from(tmp_path / "one", tmp_path / "two"), *flags)] * 2)
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_transformers_own_sharded_loading_follows_the_plan(tmp_path):
    for variant in ("default", "llama", "alibi", "experts"):
        tiny_model(**MODEL_VARIANTS[variant]).save_pretrained(tmp_path / variant)
    launch(tmp_path, [str(path) for path in tmp_path.iterdir()], worker=WORKER.with_name("load_sharded.py"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_the_shipped_accelerate_configs(tmp_path, command, gpt2b, name):
    gpt2b(command(tmp_path / "one", *STEADY, "--use-cpu"))
    launch(tmp_path, [command(tmp_path / name, *STEADY)], config=CONFIGS / f"accelerate_{name}.yaml")
    assert_same_run(tmp_path / name, tmp_path / "one")
