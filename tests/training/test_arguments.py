"""What the user set wins, however and whenever it was set, and the caller's arguments stay as they were."""

import copy
import dataclasses
import pickle

import pytest
import torch
from helpers import random_ids, tiny_model
from transformers import Trainer

from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments, Job, train
from modeling_gpt2b.training.optimizers import CompactAdamW, MuonWithAdamW

ROWS = [{"input_ids": row, "labels": row} for row in random_ids(5, 6)]


def pretrained():
    model = tiny_model(num_hidden_layers=1)
    model.record_training({"Steps": 1})
    return model


@pytest.fixture
def new(tmp_path):
    usual = {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    return lambda **fields: GPT2BTrainingArguments(str(tmp_path), **usual | fields)


def trained(new, moment, **fields):
    """A trainer after its run, whose `fields` were set at that moment."""
    args = (
        new(**fields) if moment == "built" else dataclasses.replace(new(), **fields) if moment == "replaced" else new()
    )
    if moment == "carried":
        args = pickle.loads(pickle.dumps(dataclasses.replace(new(**fields), seed=1)))
    for name in fields if moment == "assigned" else ():
        setattr(args, name, fields[name])
    trainer = GPT2BTrainer(pretrained(), args, train_dataset=ROWS)
    for name in fields if moment in ("late", "on the trainer") else ():
        setattr(args if moment == "late" else trainer.args, name, fields[name])
    before = copy.deepcopy(args.to_dict())
    trainer.train()
    assert args.to_dict() == before
    return trainer


@pytest.mark.parametrize("moment", ["built", "assigned", "replaced", "carried", "late", "on the trainer"])
def test_a_setting_takes_effect_whenever_it_is_set(new, moment):
    trainer = trained(new, moment, learning_rate=6e-4, optim="muon", bf16=True, lr_scheduler_type="constant")
    assert trainer.optimizer.param_groups[0]["lr"] == 6e-4 and type(trainer.optimizer.optimizer) is MuonWithAdamW
    assert trainer.accelerator.mixed_precision == "bf16"

    trainer = trained(new, moment, low_memory=True, optimizer_bits=32)
    assert trainer.optimizer.param_groups[0]["initial_lr"] == 5e-5 and trainer.model.dtype == torch.bfloat16
    assert type(trainer.optimizer.optimizer) is CompactAdamW and trainer.optimizer.optimizer.dtypes[0] == torch.float32
    assert trainer.model.is_gradient_checkpointing


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("moment", ["built", "assigned", "late"])
def test_checkpointing_can_be_set_beside_low_memory(new, moment):
    assert trained(new, moment, gradient_checkpointing=True).model.is_gradient_checkpointing
    assert not trained(new, moment, low_memory=True, gradient_checkpointing=False).model.is_gradient_checkpointing


def test_arguments_are_reused_without_a_trace_of_the_first_trainer(new):
    args = new()
    before = copy.deepcopy(args.to_dict())
    assert GPT2BTrainer(pretrained(), args).args.learning_rate == 5e-5 and args.to_dict() == before
    assert GPT2BTrainer(tiny_model(), args).args.learning_rate == 6e-4
    args.bf16 = True
    assert GPT2BTrainer(tiny_model(), args).accelerator.mixed_precision == "bf16"


def test_a_setter_changes_only_what_it_is_given(new):
    args = new(optim="muon", weight_decay=0.3).set_optimizer(learning_rate=1e-3).set_lr_scheduler("linear")
    used = GPT2BTrainer(pretrained(), args.set_training(batch_size=2)).args
    assert (used.muon, used.weight_decay, used.learning_rate, used.adam_beta2) == (True, 0.3, 1e-3, 0.95)
    assert (used.lr_scheduler_type, used.max_steps, used.per_device_train_batch_size) == ("linear", 1, 2)
    assert not used.lr_scheduler_kwargs
    assert new(warmup_steps=0.05).get_warmup_steps(1_000_000) == 50_000


def test_a_second_run_takes_the_new_rate(new):
    trainer = trained(new, "built")
    trainer.args.learning_rate = 0.01
    trainer.train()
    assert trainer.optimizer.param_groups[0]["initial_lr"] == 0.01


@pytest.mark.parametrize(("name", "value"), [("label_smoothing_factor", 0.1), ("ema_decay", 2)])
def test_what_cannot_take_effect_is_refused(new, name, value):
    with pytest.raises(ValueError, match=name):
        trained(new, "late", **{name: value})


def test_the_last_rows_are_dropped_if_asked(new):
    fields = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 2}
    assert trained(new, "built", **fields).state.global_step == 3
    assert trained(new, "built", **fields, dataloader_drop_last=True).state.global_step == 2


def test_a_resumed_run_saves_as_often_as_it_is_now_told(tmp_path, build):
    build(max_steps=6, save_total_limit=9).train()
    for step in (4, 6):
        (tmp_path / f"checkpoint-{step}").rename(tmp_path / f"gone-{step}")
    build(max_steps=6, save_steps=3, save_total_limit=9).train()
    assert sorted(path.name[-1] for path in tmp_path.glob("checkpoint-*")) == ["2", "3", "6"]


def test_a_job_keeps_the_arguments_that_were_set(tmp_path, story, bpe, capsys):
    bpe.save_pretrained(tmp_path / "bpe")
    job = Job(data=[str(story)], preset="tiny", tokenizer=str(tmp_path / "bpe"), max_length=8, cache_dir=str(tmp_path))
    args = GPT2BTrainingArguments(str(tmp_path / "out"), 3, max_steps=1)
    before = copy.deepcopy(args.to_dict())
    train(job, args)
    assert "1 steps of 3 ×" in capsys.readouterr().err and args.to_dict() == before


def test_a_bf16_checkpoint_stays_bf16_if_asked(tmp_path, build):
    tiny_model().bfloat16().save_pretrained(tmp_path / "base")
    trainer = build(type(tiny_model()).from_pretrained(tmp_path / "base"), bf16_weights=True, save_strategy="no")
    trainer.train()
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.bfloat16}


def test_a_trainer_that_has_lost_a_private_hook_is_refused(build, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Trainer, "_save_checkpoint")
        with pytest.raises(RuntimeError, match=r"relies on Trainer\._save_checkpoint"):
            build()
    monkeypatch.delattr(GPT2BTrainer, "_get_grad_norm")  # as if Trainer had stopped calling it
    trainer = build(warmup_steps=0)
    before = copy.deepcopy(trainer.model.model.norm.weight)
    with pytest.raises(RuntimeError, match=r"relies on Trainer\._get_grad_norm"):
        trainer.train()
    assert torch.equal(trainer.model.model.norm.weight, before)
