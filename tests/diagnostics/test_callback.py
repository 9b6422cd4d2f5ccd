"""`DiagnosticsCallback`, in Transformers' trainer and in ours."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import VOCAB, tiny_config
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments

from modeling_gpt2b import GPT2BForCausalLM
from modeling_gpt2b.diagnostics import DiagnosticsCallback, diagnose
from modeling_gpt2b.diagnostics.alarms import LossWatch
from modeling_gpt2b.diagnostics.excerpts import some_tokens
from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments

pytestmark = pytest.mark.filterwarnings("ignore:Step .* is skipped")
BOTH_TRAINERS = pytest.mark.parametrize("kind", [Trainer, GPT2BTrainer])
COUNTING = [{"input_ids": ids, "labels": ids} for start in range(256) for ids in [(start + torch.arange(16)) % 8]]


class Reporter(TrainerCallback):
    """Stands where TensorBoard's callback does: before ours."""

    def __init__(self):
        self.logged = {}

    def on_log(self, args, state, control, logs=None, **kwargs):
        self.logged.setdefault(state.global_step, {}).update(logs)


class Fault(TrainerCallback):
    def __init__(self, step, plant):
        self.step, self.plant = step, plant

    @torch.no_grad()
    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step + 1 == self.step:
            self.plant(model.model.layers[2])


def build(folder, kind=Trainer, callbacks=(), rows=COUNTING, lora=False, fields=None, **arguments):
    torch.manual_seed(0)
    model = GPT2BForCausalLM(tiny_config(num_hidden_layers=4, **fields or {}))
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if lora else model
    usual = {"max_steps": 24, "per_device_train_batch_size": 4, "learning_rate": 2e-3, "logging_steps": 1}
    usual |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    args = (TrainingArguments if kind is Trainer else GPT2BTrainingArguments)(folder, **usual | arguments)
    return kind(model, args, train_dataset=rows, callbacks=list(callbacks))


def watch(trainer, **options):
    callback = DiagnosticsCallback(trainer, **options)
    trainer.add_callback(callback)
    trainer.train()
    return callback


@BOTH_TRAINERS
def test_the_reporters_get_the_statistics_and_the_run_is_unchanged(kind, tmp_path, capsys):
    settings = {"max_steps": 6, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    settings |= {"fields": {"residual_dropout": 0.1, "attention_dropout": 0.1}, "rows": COUNTING[:1] * 64}
    plain = build(tmp_path, kind, **settings)
    first = diagnose(plain.model, COUNTING[0]["input_ids"].expand(4, -1))
    plain.train()
    watched = build(tmp_path, kind, [reporter := Reporter()], **settings)
    callback = watch(watched, every=3)

    assert [step for step, logs in reporter.logged.items() if "diagnostics/findings" in logs] == [1, 3, 6]
    assert all("loss" in logs for logs in reporter.logged.values())
    assert {f"diagnostics/{name}": value for name, value in first.scalars().items()}.items() <= reporter.logged[
        1
    ].items()
    assert (
        reporter.logged[6]["diagnostics/attention_entropy/layer_3"] == callback.latest.layers[3].attention.mean_entropy
    )
    assert "diagnostics/" not in capsys.readouterr().out
    assert all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
    assert not callback.alarms and not watched.model._forward_hooks


@BOTH_TRAINERS
@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (lambda block: block.mlp.up_proj.weight[0].fill_(math.nan), "the loss is nan"),
        (lambda block: block.mlp.down_proj.weight.mul_(-100), "spiked"),
        (lambda block: block.mlp.down_proj.bias.copy_(torch.linspace(-1.3, 1.3, 64)), "first to have changed much"),
        (
            lambda block: block.mlp.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 0,)),
            "the gradient is not finite",
        ),
    ],
)
def test_the_first_layer_affected_is_named_once(kind, plant, words, tmp_path):
    trainer = build(tmp_path, kind, [Fault(22, plant), reporter := Reporter()])
    (alarm,) = watch(trainer, every=10).alarms
    assert (alarm.step, alarm.layer) == (22, 2) and words in alarm.message and "Layer 2" in alarm.message
    assert reporter.logged[22]["diagnostics/first_layer_affected"] == 2


def test_a_spike_from_the_data_blames_no_layer(tmp_path):
    noise = torch.randint(8, (16,), generator=torch.Generator().manual_seed(0))
    rows = [*COUNTING[:154], *[{"input_ids": noise, "labels": noise + VOCAB - 8}] * 2, *COUNTING[:4]]
    trainer = build(tmp_path, rows=rows, max_steps=40, train_sampling_strategy="sequential")
    (alarm,) = watch(trainer, every=10).alarms
    assert (alarm.step, alarm.layer) == (39, None) and "this step's data" in alarm.message
    assert alarm.diagnosis.tokens == [str(token) for token in noise.tolist()]


def test_a_loss_that_the_trainer_computes_is_watched_too(tmp_path):
    fault = Fault(22, lambda block: block.mlp.down_proj.weight.mul_(-100))
    (alarm,) = watch(build(tmp_path, callbacks=[fault], label_smoothing_factor=0.1), every=10).alarms
    assert (alarm.step, alarm.layer) == (22, 2)


def test_adapters_and_mixed_precision(tmp_path):
    callback = watch(build(tmp_path, GPT2BTrainer, lora=True, bf16=True, max_steps=2), every=2, max_tokens=8)
    assert callback.latest.healthy and callback.latest.token_count == 8
    assert any("lora_B" in name and weight.values.std > 0 for name, weight in callback.latest.weights.items())


def test_a_falling_noisy_loss_raises_no_alarm_and_hides_no_spike():
    noise, watch = torch.randn(3000, generator=torch.Generator().manual_seed(0)).tolist(), LossWatch()
    losses = [3 + 8 * math.exp(-step / 40) + 0.1 * value for step, value in enumerate(noise)]
    for step in (30, 2000, 2010):
        losses[step] += 2
    assert [step for step, loss in enumerate(losses) if watch.trouble_with(loss)] == [30, 2000, 2010]


def test_an_excerpt_skips_left_padding_and_needs_no_answer():
    ids, mask = torch.arange(20)[None], (torch.arange(20) >= 5)[None]
    part = some_tokens({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(ids < 18, -100)}, 4)
    assert {name: tensor.tolist() for name, tensor in part.items()} == {
        "input_ids": [[5, 6, 7, 8]],
        "attention_mask": [[True] * 4],
    }


def test_a_step_that_cannot_be_diagnosed_does_not_end_the_run(tmp_path):
    def run_out_of_memory(module, args):
        if not module.training:
            raise torch.OutOfMemoryError

    trainer = build(tmp_path, max_steps=2)
    trainer.model.model.norm.register_forward_pre_hook(run_out_of_memory)
    assert watch(trainer).latest is None and trainer.state.global_step == 2


def test_mistakes_are_named(tmp_path):
    with pytest.raises(TypeError, match="Pass the trainer"):
        DiagnosticsCallback(100)
    with pytest.raises(ValueError, match="`every`"):
        DiagnosticsCallback(build(tmp_path), every=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"fsdp_size": 2}, {"tp_size": 2}])
def test_two_processes(layout, tmp_path):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", __file__, tmp_path, json.dumps(layout)], check=True, env=env)
    assert json.loads((tmp_path / "seen.json").read_text()) == {"alarms": [[22, 2]], "is_unchanged": True}


def run_in_each_process(folder, layout):
    fault = Fault(22, lambda block: block.mlp.down_proj.weight.mul_(-100))
    trainers = [build(folder, GPT2BTrainer, [fault], **layout) for _ in range(2)]
    trainers[0].train()
    alarms = [[alarm.step, alarm.layer] for alarm in watch(trainers[1], every=10).alarms]
    plain, watched = ([entry.get("loss") for entry in trainer.state.log_history] for trainer in trainers)
    if trainers[1].is_world_process_zero():
        Path(folder, "seen.json").write_text(json.dumps({"alarms": alarms, "is_unchanged": plain == watched}))


if __name__ == "__main__":
    run_in_each_process(sys.argv[1], json.loads(sys.argv[2]))
