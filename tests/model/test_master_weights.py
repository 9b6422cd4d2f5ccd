"""The plain `Trainer` on half-precision checkpoints, against the same run loaded in float32."""

import copy

import pytest
import torch
from helpers import DEVICE, assert_close, packed, random_ids, tiny_model
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

IDS = random_ids(4, 16)
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model(eos_token_id=0).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("bf16"))
    return folder


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def trainer_for(output, **how):
    options = {"learning_rate": 2e-5, "max_steps": 6, "per_device_train_batch_size": 2, "save_steps": 3}
    arguments = TrainingArguments(output, disable_tqdm=True, use_cpu=DEVICE == "cpu", report_to=[], **options)
    return Trainer(args=arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS], **how)


def trained(output, resume=None, **how):
    (trainer := trainer_for(output, **how)).train(resume)
    return trainer.model.state_dict()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
def test_a_checkpoint_loaded_with_defaults_trains_and_resumes_as_float32_does(tmp_path, stored, messages):
    tiny_model().to(stored).save_pretrained(base := tmp_path / "base")
    expected = trained(tmp_path / "wide", model=load(base, dtype=torch.float32))
    assert load(base).dtype == stored and not messages
    assert_close(trained(tmp_path / "run", model=load(base)), expected, 1e-6)
    assert len(messages) == 1 and f"dtype={stored}" in messages[0]
    halfway = str(tmp_path / "run" / "checkpoint-3")
    assert_close(trained(tmp_path / "again", halfway, model=load(base)), expected, 1e-6)
    assert_close(trained(tmp_path / "init", halfway, model_init=lambda: load(base)), expected, 1e-6)
    assert_close(load(tmp_path / "run" / "checkpoint-6", device_map=DEVICE).state_dict(), expected, 1e-6)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda folder: load(folder, dtype="auto").to("cpu"), torch.float32),
        (lambda folder: copy.deepcopy(load(folder)), torch.float32),
        (lambda folder: AutoModel.from_pretrained(folder), torch.float32),
        (lambda folder: load(folder).model, torch.float32),
        (lambda folder: torch.nn.Sequential(load(folder)), torch.float32),
        (lambda folder: AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)), torch.float32),
        (lambda folder: load(folder, dtype=torch.bfloat16), torch.bfloat16),
        (lambda folder: load(folder, torch_dtype="bfloat16"), torch.bfloat16),
        (lambda folder: load(folder).bfloat16(), torch.bfloat16),
        (lambda folder: torch.nn.Sequential(load(folder)).to(torch.float16), torch.float16),
        (lambda folder: load(folder).float().bfloat16(), torch.bfloat16),
        (lambda folder: load(folder).train().bfloat16(), torch.bfloat16),
        (lambda folder: load(folder).requires_grad_(False), torch.bfloat16),
    ],
)
def test_only_a_dtype_that_nobody_chose_is_changed(folder, make, dtype):
    assert {weight.dtype for weight in make(folder).train().parameters()} == {dtype}


def test_evaluating_and_training_an_adapter_leave_the_weights_narrow(folder, tmp_path):
    peft, model = pytest.importorskip("peft"), load(folder)
    trainer = trainer_for(tmp_path, model=model)
    trainer.evaluate(trainer.train_dataset)
    weights = trained(tmp_path, model=peft.get_peft_model(model, peft.LoraConfig()))
    assert {("lora" in name, weight.dtype) for name, weight in weights.items()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }


def test_data_parallel_training_still_reduces_its_gradients(folder, process_group):
    model, reduced = DistributedDataParallel(load(folder)), []

    def note(state, bucket):
        reduced.append(bucket.buffer().dtype)
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    model.register_comm_hook(None, note)
    model.train()(IDS, labels=IDS).loss.backward()
    assert set(reduced) == {torch.float32}
    assert load(folder).train().dtype == torch.float32  # a process group alone is no obstacle


def test_a_model_that_is_already_sharded_or_wrapped_is_refused(folder, process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (1,)))

    for wrap in (shard, lambda model: DistributedDataParallel(torch.nn.Sequential(model))):
        with pytest.raises(ValueError, match=r"dtype=torch\.float32"):
            wrap(load(folder)).train()
        assert wrap(load(folder, dtype=torch.bfloat16)).train().training


def test_hidden_end_tokens_are_reported_once(folder, messages):
    def warnings_for(ids, labels, **inputs):
        model, before = load(folder, dtype=torch.float32).train(), len(messages)
        for _ in range(3):
            model(ids, labels=labels, **inputs)
        return sum("learn to stop" in message for message in messages[before:])

    ids, mask = torch.tensor([[5, 6, 7, 0], [5, 6, 0, 0]]), torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
    assert warnings_for(ids, ids.masked_fill(ids == 0, -100), attention_mask=mask) == 1
    assert warnings_for(ids, ids.masked_fill(mask == 0, -100), attention_mask=mask) == 0
    assert warnings_for(ids, ids.masked_fill(ids == 0, -100), attention_mask=(ids != 0).long()) == 0  # mere padding
    ids, positions = packed([torch.tensor([0, 5, 6]), torch.tensor([0, 7])]).values()
    assert warnings_for(ids, ids.masked_fill(positions == 0, -100), position_ids=positions) == 0
