import json
import multiprocessing
import random
import resource
import shutil
import signal
import time

import pytest
import torch
from helpers import assert_close, random_ids, tiny_model
from safetensors.torch import load_file

from gpt2b_cli import main
from modeling_gpt2b.folders import STAGING_PREFIX
from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments

SAVING = ["--save-steps", 2, "--save-total-limit", 9]


def weights(folder):
    return {
        str(path.relative_to(folder)): load_file(path)
        for path in folder.rglob("*.safetensors")
        if "checkpoint-" not in str(path)
    }


@pytest.mark.parametrize(
    "flags",
    [
        ["--ema", "--gradient-accumulation-steps", 13, "--set", "survival_prob=0.7", "--set", "num_experts=2"],
        ["--low-memory", "--ema"],
        ["--lora", "--ema"],
        ["--optim", "muon"],
    ],
    ids=lambda flags: flags[0],
)
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, command, gpt2b, flags):
    whole = gpt2b(command(tmp_path / "whole", *SAVING, *flags))
    shutil.copytree(tmp_path / "whole" / "checkpoint-4", tmp_path / "resumed" / "checkpoint-4")
    for _ in range(2):  # the second time, the run is already finished
        resumed = gpt2b(command(tmp_path / "resumed", *SAVING, *flags))
        assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), 0)
        assert (resumed["steps"], resumed["eval_loss"]) == (6, whole["eval_loss"])
    assert not (tmp_path / "resumed" / "checkpoint-2").exists()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--ema"], ["--ema", "--low-memory"]], ids=["fp32", "low-memory"])
def test_a_run_killed_at_random_moments_ends_like_an_unbroken_one(tmp_path, command, gpt2b, flags):
    flags = [*flags, "--max-steps", 90, "--save-steps", 3, "--gradient-accumulation-steps", 2]
    context, folder, chance = multiprocessing.get_context("forkserver"), tmp_path / "killed", random.Random(0)
    context.set_forkserver_preload(["modeling_gpt2b.training"])

    def start(folder):
        process = context.Process(target=main, args=(command(folder, *flags),))
        process.start()
        return process

    start(tmp_path / "whole").join()
    kills = mid_save = 0
    while True:
        earlier, process = set(folder.glob("checkpoint-*")), start(folder)
        while process.is_alive() and set(folder.glob("checkpoint-*")) <= earlier:
            time.sleep(0.005)
        process.join(chance.uniform(0, 0.3))
        while kills % 2 and process.is_alive() and not list(folder.glob(f"{STAGING_PREFIX}*")):
            time.sleep(0.001)
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        kills, mid_save = kills + 1, mid_save + bool(list(folder.glob(f"{STAGING_PREFIX}*")))
    assert kills >= 3 and mid_save >= 1
    assert len(weights(folder)) == 2 and not list(folder.glob(f"{STAGING_PREFIX}*"))
    assert_close(weights(folder), weights(tmp_path / "whole"), 0)


def test_a_stream_resumes_in_its_second_pass(tmp_path):
    import datasets

    ids = random_ids(10, 8).tolist()
    rows = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids}).to_iterable_dataset(2).shuffle(seed=1)

    def run(folder):
        args = GPT2BTrainingArguments(str(folder), 4, max_steps=6, save_steps=4, disable_tqdm=True)
        trainer = GPT2BTrainer(tiny_model(residual_dropout=0.2), args, train_dataset=rows)
        trainer.train()
        return trainer.model.state_dict()

    whole = run(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-6")
    assert_close(run(tmp_path), whole, 0)


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert main(command(folder, *SAVING)) == 0
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "residual_dropout=0"], "residual_dropout was 0.1 and is 0"),
        (["--max-steps", 9], "max_steps was 6 and is 9"),
        (["--seed", 1], "seed was 42"),
        (["--max-length", 16], "data was"),
        (["--lora"], "adapter was False"),
        (["--gradient-accumulation-steps", 2], "the global batch was 4 and is 8"),
    ],
)
def test_another_setting_is_refused_by_name(folder, command, gpt2b, flags, message):
    assert message in gpt2b(command(folder, *flags), fails=True)


def test_other_data_is_refused_unless_the_run_is_to_be_replaced(folder, tmp_path, story, command, gpt2b):
    other, before = tmp_path / "other.txt", weights(folder)
    other.write_text(story.read_text().replace("herring", "haddock", 1))
    assert "data was" in gpt2b(command(folder, data=other), fails=True)
    assert_close(weights(folder), before, 0)
    assert gpt2b(command(folder, "--overwrite", "--max-steps", 3, data=other))["steps"] == 3
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-3"]


@pytest.mark.parametrize("name", ["state/model.norm.weight.pt", "schedule.pt", "model.safetensors", "checkpoint.json"])
def test_an_incomplete_checkpoint_is_refused(folder, command, gpt2b, name):
    path = folder / "checkpoint-6" / name
    path.write_bytes(path.read_bytes()[:100])
    assert name in gpt2b(command(folder), fails=True)
    path.unlink()
    assert "incomplete" in gpt2b(command(folder), fails=True)


@pytest.mark.parametrize("name", ["state/model.embed_tokens.weight.pt", "model.safetensors"])
def test_one_changed_bit_is_noticed(folder, command, gpt2b, name):
    data = bytearray((folder / "checkpoint-6" / name).read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "checkpoint-6" / name).write_bytes(data)
    assert f"{name} is missing or has changed" in gpt2b(command(folder), fails=True)


def test_a_later_format_is_refused(folder, command, gpt2b):
    (folder / "checkpoint-6" / "checkpoint.json").write_text(json.dumps({"version": 99}))
    assert "format 99" in gpt2b(command(folder, "--overwrite"), fails=True)


@pytest.mark.parametrize("limit", [50_000, 600_000], ids=["weights", "optimizer"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, command, gpt2b, limit):
    """A limit on a file's size fails a write just as a full disk does."""
    words = command(tmp_path, "--save-steps", 4, "--set", "vocab_size=8000", "--set", "hidden_size=12")
    gpt2b(words)
    whole = weights(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-6")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        message = gpt2b(words, fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "Cannot write" in message and "File too large" in message and "disk is full" in message
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["checkpoint-4"]
    gpt2b(words)
    assert_close(weights(tmp_path), whole, 0)


def test_checkpoints_are_also_made_by_the_clock(tmp_path, command, gpt2b):
    gpt2b(command(tmp_path, "--save-minutes", 1e-9, "--max-steps", 3))
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert torch.load(tmp_path / "checkpoint-3" / "state" / "model.norm.bias.pt", weights_only=True)["step"] == 3
