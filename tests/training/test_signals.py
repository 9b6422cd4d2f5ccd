"""Ctrl-C and SIGTERM cost a run no step."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from helpers import assert_close, random_ids
from safetensors.torch import load_file
from transformers import TrainerCallback

ROWS = [{"input_ids": row, "labels": row} for row in random_ids(12, 6)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def signalling(event, step, *numbers):
    """Options for a trainer that gets these signals once, at that event."""
    pending = list(numbers)

    def send(self, args, state, control, **kwargs):
        while state.global_step == step and pending:
            signal.raise_signal(pending.pop(0))

    return {"callbacks": [type("Signaller", (TrainerCallback,), {event: send})()], "eval_dataset": ROWS}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("event", "number", "rows"),
    [
        ("on_step_end", signal.SIGINT, ROWS),
        ("on_substep_end", signal.SIGTERM, Stream()),
        ("on_prediction_step", signal.SIGTERM, ROWS),
    ],
)
def test_a_signal_saves_the_step_and_the_run_ends_as_an_unbroken_one(tmp_path, build, event, number, rows):
    settings = {"max_steps": 5, "save_steps": 99, "gradient_accumulation_steps": 2, "eval_with_ema": True}
    settings |= {"eval_strategy": "steps", "eval_steps": 3, "rows": rows}
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    stopped = build(options=signalling(event, 3, number), **settings)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as stop:
        stopped.train()
    assert number == signal.SIGINT or stop.value.code == 143
    assert names(tmp_path) == ["checkpoint-3"]
    assert [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)] == handlers

    shutil.copytree(tmp_path / "checkpoint-3", tmp_path / "again" / "checkpoint-3")
    whole, again = (
        build(folder=tmp_path / name, options={"eval_dataset": ROWS}, **settings) for name in ("whole", "again")
    )
    for trainer in (whole, again, stopped):
        trainer.train()
        assert_close(trainer.model.state_dict(), whole.model.state_dict(), 0)
    assert again.steps_trained == stopped.steps_trained == 2


def test_a_second_signal_stops_at_once(tmp_path, build):
    with pytest.raises(KeyboardInterrupt):
        build(options=signalling("on_step_end", 3, signal.SIGTERM, signal.SIGINT)).train()
    assert names(tmp_path) == ["checkpoint-2"]


def test_a_signal_before_the_first_step_replaces_nothing(tmp_path, build):
    build().train()
    with pytest.raises(KeyboardInterrupt):
        build(seed=1, options=signalling("on_train_begin", 0, signal.SIGINT)).train(start_over=True)
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_the_programs_own_handler_runs_after_the_checkpoint(tmp_path, build):
    seen = []
    usual = signal.signal(signal.SIGTERM, lambda *_: seen.extend(names(tmp_path)))
    try:
        with pytest.raises(SystemExit):
            build(options=signalling("on_step_end", 1, signal.SIGTERM)).train()
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert seen == ["checkpoint-1"]


def test_another_thread_can_train(build):
    trainer = build()
    thread = threading.Thread(target=trainer.train)
    thread.start()
    thread.join()
    assert trainer.steps_trained == 4


@pytest.mark.slow
@pytest.mark.parametrize("case", ["workers", "torchrun", "one rank"])
def test_real_processes_save_and_resume(tmp_path, command, gpt2b, case):
    flags = ["--max-steps", 150, "--batch-tokens", 256, "--logging-steps", 1, "--use-cpu"]
    launcher = [] if case == "workers" else ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launcher += ["--local-addr=127.0.0.1"] if launcher else []
    layout = {"workers": ["--dataloader-num-workers", 1], "torchrun": [], "one rank": ["--fsdp"]}[case]
    words, log = (
        [sys.executable, *launcher, "-m", "gpt2b_cli", *command(tmp_path / "run", *flags, *layout)],
        tmp_path / "log",
    )
    with log.open("w") as file:
        job = psutil.Popen(words, stdout=file, stderr=subprocess.STDOUT, env=os.environ | {"OMP_NUM_THREADS": "1"})
    try:
        while "'loss'" not in log.read_text():
            assert job.poll() is None, log.read_text()
            time.sleep(0.02)
        for process in job.children()[-1:] if case == "one rank" else [*job.children(), job]:
            process.terminate()
        assert job.wait(120) == 143 or launcher
    finally:
        for process in [*job.children(recursive=True), job] if job.poll() is None else ():
            process.kill()
    (saved,) = (tmp_path / "run").iterdir()
    assert f"The run resumes from {saved}" in log.read_text() and load_file(saved / "model.safetensors")
    step = int(saved.name.removeprefix("checkpoint-"))
    assert gpt2b(command(tmp_path / "run", *flags))["steps_trained_now"] == 150 - step
