"""The loss, the lazy logits, and the plain `Trainer`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import VOCAB, assert_close, cache_of, gradients, padded, random_ids, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from modeling_gpt2b import GPT2BForSequenceClassification, GPT2BForTokenClassification, loss
from modeling_gpt2b.lazy_logits import _Recipe

IDS = random_ids(4, 12)
UNEVEN = [{"input_ids": row, "labels": row.masked_fill(torch.arange(12) < 3 * i, -100)} for i, row in enumerate(IDS)]


def train(model, folder, data=UNEVEN, trainer=(), **options):
    options = {"max_steps": 1, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.1, **options}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, max_grad_norm=0, **options)
    trainer = Trainer(model, arguments, train_dataset=data, **dict(trainer))
    return trainer, trainer.train().training_loss


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("chunk", [7, 512])
def test_the_fused_loss_equals_the_plain_one_across_chunks(tied, chunk, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_ROWS, "cpu", chunk)
    model, labels = tiny_model(tie_word_embeddings=tied), torch.stack([row["labels"] for row in UNEVEN])
    expected = gradients(model, input_ids=IDS, labels=labels)
    assert_close(expected["loss"], F.cross_entropy(model(IDS).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))
    assert_close(gradients(model.train(), input_ids=IDS, labels=labels), expected)
    assert_close(gradients(model, input_ids=IDS, shift_labels=F.pad(labels[:, 1:], (0, 1), value=-100)), expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("total", [None, 0, torch.tensor(0)], ids=repr)
def test_nothing_to_score_gives_zero(training, total):
    model = tiny_model(num_experts=2).train(training)
    result = gradients(model, input_ids=IDS, labels=torch.full_like(IDS, -100), num_items_in_batch=total)
    assert not any(value.any() for value in result.values())


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_a_fully_masked_row_changes_nothing(backend):
    model, mask = tiny_model(attn_implementation=backend).train(), torch.tensor([[1], [0]]).expand(2, 12)
    expected = gradients(model, input_ids=IDS[:1], labels=IDS[:1])
    assert_close(gradients(model, input_ids=IDS[:2], attention_mask=mask, labels=IDS[:2]), expected)


def test_logits_in_training_are_right_and_differentiable():
    def run(model):
        model.zero_grad()
        output = model(IDS, labels=IDS)
        (output.loss + output.logits[:, 3:].square().mean()).backward()
        return output.logits.detach().clone(), [parameter.grad for parameter in model.parameters()]

    assert_close(run(tiny_model().train()), run(tiny_model()))


def test_logits_read_after_the_optimizer_step_are_those_of_the_forward_pass():
    model = tiny_model().train()
    expected, output = model(IDS).logits.detach(), model(IDS, labels=IDS)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    logits = output.logits.detach()
    for read in (torch.tensor(logits.tolist()), torch.tensor(logits.numpy()), pickle.loads(pickle.dumps(logits))):
        assert_close(read, expected)
    assert_close(copy.deepcopy(logits) + 0, expected)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_trainer_step_never_holds_all_the_logits(bf16, tmp_path, monkeypatch):
    monkeypatch.setattr(_Recipe, "compute", None)
    model = tiny_model()
    monkeypatch.setattr(torch.nn.Linear, "forward", _refusing(model.lm_head, torch.nn.Linear.forward))
    assert train(model, tmp_path, bf16=bf16)[1] > 0


def _refusing(head, forward):
    return lambda module, x: pytest.fail("the head ran on every token") if module is head else forward(module, x)


def test_a_hooked_head_and_a_custom_loss_function_are_used():
    model = tiny_model().train()
    handle = model.lm_head.register_forward_hook(lambda module, inputs, output: output * 0)
    assert_close(model(IDS, labels=IDS).loss, torch.tensor(float(VOCAB)).log())
    handle.remove()
    model.loss_function = lambda logits, **_: logits.mean()
    assert_close(model(IDS, labels=IDS).loss, model(IDS).logits.mean())


def test_a_dispatch_mode_sees_every_product():
    class Count(TorchDispatchMode):
        products = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.products += func in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default)
            return func(*args, **kwargs or {})

    with torch.no_grad(), Count() as count:
        tiny_model()(IDS)
    assert count.products == 2 * 6 + 1


@pytest.mark.parametrize("cls", [None, GPT2BForTokenClassification, GPT2BForSequenceClassification])
def test_accumulation_equals_one_large_batch(cls, tmp_path):
    build = (lambda: tiny_model(cls, num_labels=VOCAB, pad_token_id=0)) if cls else tiny_model
    data = [{"input_ids": row, "labels": row[0]} for row in IDS] if cls is GPT2BForSequenceClassification else UNEVEN
    whole, parts = build(), build()
    expected = train(whole, tmp_path, data)[1]
    actual = train(parts, tmp_path, data, per_device_train_batch_size=1, gradient_accumulation_steps=4)[1]
    assert actual == pytest.approx(expected, abs=1e-5)
    assert_close(parts.state_dict(), whole.state_dict(), 1e-5)


def test_label_smoothing_shifts_the_labels(tmp_path):
    logits, labels = tiny_model()(IDS).logits, torch.stack([row["labels"] for row in UNEVEN])
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1).item()
    assert train(tiny_model(), tmp_path, label_smoothing_factor=0.1)[1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"num_experts": 3}], ids=str)
def test_metrics_get_the_logits_alone_and_the_trained_model_keeps_its_cache(options, tmp_path):
    seen = []
    model, metrics = tiny_model(**options), {"compute_metrics": lambda batch: seen.append(batch.predictions) or {}}
    trainer, _ = train(model, tmp_path, trainer=metrics)
    trainer.evaluate(UNEVEN)
    assert_close(torch.tensor(seen[0]), model(IDS).logits)
    trainer.save_model()
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert cache_of(each.generate(IDS, max_new_tokens=2, return_dict_in_generate=True)).get_seq_length() == 13


def test_training_makes_no_cache():
    assert cache_of(tiny_model().train()(IDS)) is None


@pytest.mark.parametrize("side", ["left", "right"])
def test_classifiers_ignore_padding(side):
    rows = [IDS[0], IDS[1, :5]]
    batch, sequences, tokens = (
        padded(rows, side),
        *map(tiny_model, (GPT2BForSequenceClassification, GPT2BForTokenClassification)),
    )
    assert_close(sequences(**batch).logits[1], sequences.score(sequences.model(rows[1][None])[0][0, -1]))
    assert_close(tokens(**batch).logits[1, batch["attention_mask"][1].bool()], tokens(rows[1][None]).logits[0])


@pytest.mark.parametrize("ignored", [slice(0), slice(3, 9), slice(None)])
def test_the_loss_without_gradients_is_taken_in_pieces(ignored, monkeypatch):
    monkeypatch.setattr(loss, "_CACHED_LOGITS", 300)
    model, ids = tiny_model(), random_ids(2, 11)
    labels = ids.clone()
    labels[:, ignored] = -100
    assert_close(torch.no_grad()(model)(ids, labels=labels).loss, model(ids, labels=labels).loss)
