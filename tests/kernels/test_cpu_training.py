"""The CPU's training kernels (products, linear layers, dropout, the loss) against plain PyTorch."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import VARIANTS, VOCAB, assert_close, gradients, random_ids, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from modeling_gpt2b import loss, ops, tiled_attention, training_ops
from modeling_gpt2b.configuration_gpt2b import DROPOUTS
from modeling_gpt2b.self_check import SelfCheck

cpu_training = pytest.importorskip("modeling_gpt2b.cpu_training", exc_type=ImportError)
# The products that AMD's CPUs, Intel's with bfloat16 instructions and those without them get.
CPUS = {"own": (True, True), "library": (False, True), "widened": (False, False), "own widened": (True, False)}


@pytest.fixture(autouse=True, scope="module")
def kernels_take_tiny_sizes():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("FEWEST_ROWS", "FEWEST_MULTIPLICATIONS", "FEWEST_DROPPED"):
            patch.setattr(training_ops, name, 1)
        patch.setattr(cpu_training, "_FEWEST_OWN_ROWS", 1)
        patch.setattr(SelfCheck, "passes", lambda *_: True)  # Some tests count the kernels' calls.
        yield


@pytest.fixture(params=CPUS, scope="module")
def cpu(request):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in zip(("OWN_FLOAT32", "NATIVE_BFLOAT16"), CPUS[request.param], strict=True):
            patch.setattr(cpu_training, name, value)
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def without_kernels(patch):
    patch.setattr(training_ops, "Linear", None)
    patch.setattr(training_ops, "Dropout", None)
    patch.setattr(loss, "cpu_product", None)
    patch.setattr(tiled_attention, "cpu_forward_pass", None)


def relative_error(actual, expected):
    return (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-3)


def strided(rows, columns, form, dtype):
    return {
        "rows": lambda: torch.randn(rows, columns, dtype=dtype),
        "columns": lambda: torch.randn(columns, rows, dtype=dtype).T,
        "slice": lambda: torch.randn(rows, columns + 5, dtype=dtype)[:, 3:-2],
        "gaps": lambda: torch.randn(rows, 2 * columns, dtype=dtype)[:, ::2],
        "expanded": lambda: torch.randn((), dtype=dtype).expand(rows, columns),
    }[form]()


@settings(max_examples=60)
@given(
    sizes=st.tuples(*[st.sampled_from([1, 7, 33, 64, 130, 401])] * 3),
    forms=st.tuples(*[st.sampled_from(["rows", "columns", "slice", "gaps", "expanded"])] * 2),
    dtypes=st.tuples(*[st.sampled_from([torch.float32, torch.bfloat16])] * 2),
    extra=st.sampled_from([None, "bias", "adds"]),
)
def test_product(cpu, sizes, forms, dtypes, extra):
    torch.manual_seed(0)
    rows, depth, columns = sizes
    left, right = strided(rows, depth, forms[0], dtypes[0]), strided(depth, columns, forms[1], dtypes[0])
    out = torch.randn(rows, columns, dtype=dtypes[1]) * (1 if extra == "adds" else torch.nan)
    bias = torch.randn(columns) if extra == "bias" else None
    expected = left.double() @ right.double() + {None: 0, "bias": bias, "adds": out}[extra]
    with torch.no_grad():
        cpu_training.product(out, left, right, bias, extra == "adds")
    assert relative_error(out, expected) < (2e-2 if torch.bfloat16 in dtypes else 1e-5)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_product_on_several_threads(cpu, set_threads, threads):
    set_threads(threads)
    left, right, out = torch.randn(150, 400), torch.randn(400, 801), torch.full((150, 801), torch.nan)
    with torch.no_grad():
        cpu_training.product(out, left, right)
    assert_close(out, left @ right)


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("variant", ["default", "llama", "experts", "mixtral"])
def test_models_train_as_without_kernels(cpu, monkeypatch, variant, precision):
    # Every token takes every expert where rounding could change the routing.
    options = {"num_experts_per_tok": 4} if precision != "float32" and "num_experts" in VARIANTS[variant] else {}
    model, ids = tiny_model(**VARIANTS[variant], **options).train(), random_ids(2, 37)
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, -100)}
    subject = copy.deepcopy(model).bfloat16() if precision == "bfloat16" else model
    with torch.autocast("cpu", enabled=precision == "autocast"):
        actual = gradients(subject, **batch)
    without_kernels(monkeypatch)
    for name, expected in gradients(model, **batch).items():
        if not name.endswith("k_proj.bias"):  # whose gradient is rounding error alone
            assert relative_error(actual[name], expected) < (1e-4 if precision == "float32" else 8e-2), name


def test_an_expert_without_rows_gets_zero_gradients(cpu):
    weights, biases = nn.Parameter(torch.randn(4, 20, 8)), nn.Parameter(torch.randn(4, 20))
    x, groups = torch.randn(9, 8, requires_grad=True), torch.tensor([1] * 4 + [2] * 5)
    actual = ops.grouped_linear(x, groups, weights, biases)
    expected = (weights[groups] @ x[..., None])[..., 0] + biases[groups]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), (x, weights, biases)) for y in (actual, expected)))


def test_frozen_weights_cost_no_product_and_keep_no_input(monkeypatch):
    linear, x = nn.Linear(8, 12).requires_grad_(False), torch.randn(5, 8, requires_grad=True)
    saved, products, product = [], [], cpu_training.product
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        (output,) = ops.project(x, linear)
    assert [tensor.shape for tensor in saved] == [(12, 8)]
    monkeypatch.setattr(cpu_training, "product", lambda out, *rest, **options: products.append(product(out, *rest)))
    output.sum().backward()
    assert len(products) == 1
    assert_close(x.grad, linear.weight.sum(dim=0).expand(5, 8))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("probability", [0.0, 0.3])
def test_the_mlp_makes_its_inner_activations_again(monkeypatch, gated, probability):
    mlp = tiny_model(gated_mlp=gated, activation_dropout=probability).model.layers[0].mlp.train()
    x = torch.randn(2, 9, 64, requires_grad=True)

    def run():
        torch.manual_seed(0)
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
            output = mlp(x)
        wide = sum(tensor.shape == (2, 9, 256) for tensor in saved.values())
        return torch.autograd.grad(output.square().sum(), [x, *mlp.parameters()]), wide

    actual, kept = run()
    monkeypatch.setattr(training_ops, "_recipe", lambda x: None)
    expected, kept_without_recipes = run()
    assert_close(actual, expected, 1e-6)
    assert kept == kept_without_recipes - 1


def test_a_hook_may_change_the_inner_activations_in_place(monkeypatch):
    model, ids = tiny_model().train(), random_ids(2, 9)
    model.model.layers[0].mlp.dropout.register_forward_hook(lambda module, inputs, output: output.mul_(2))
    actual = gradients(model, input_ids=ids, labels=ids)
    without_kernels(monkeypatch)
    assert_close(actual, gradients(model, input_ids=ids, labels=ids))


def test_outputs_may_be_changed_in_place():
    linear, x = nn.Linear(8, 12), torch.randn(2, 5, 8, requires_grad=True)
    grads = [torch.autograd.grad(y.relu_().sum(), x) for y in (ops.project(x, linear)[0], linear(x))]
    assert_close(*grads)


def test_second_derivatives_are_right_or_refused(monkeypatch):
    model, ids = tiny_model().train(), random_ids(2, 20)
    model.set_attn_implementation("eager")
    parameters = list(model.parameters())

    def curvature(value):
        grads = torch.autograd.grad(value, parameters, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), parameters)

    for value in (model(ids, labels=ids).loss, model(ids, labels=ids).logits.sum()):
        with pytest.raises(RuntimeError, match="without `labels`"):
            curvature(value)
    actual = curvature(F.cross_entropy(model(ids).logits.mT, ids))
    without_kernels(monkeypatch)
    assert_close(actual, curvature(F.cross_entropy(model(ids).logits.mT, ids)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [1, VOCAB, 128])
def test_cross_entropy(dtype, vocab_size):
    torch.manual_seed(0)
    logits, targets = (torch.randn(9, 128) * 30).to(dtype), torch.randint(vocab_size, (9,))
    targets[::4] = -100
    expected = logits.clone()
    summed = loss.cross_entropy_in_place(expected, targets, vocab_size, 8.0)
    assert_close(loss.cpu_cross_entropy(logits, targets, vocab_size, 8.0), summed)
    assert_close(logits, expected, 1e-4 if dtype == torch.float32 else 1e-2)
    with pytest.raises(IndexError, match="vocabulary"):
        loss.cpu_cross_entropy(logits, targets + 1000, vocab_size, 8.0)


def test_unscored_rows_get_no_logits(monkeypatch):
    rows, cross_entropy, ids = [], loss.cpu_cross_entropy, random_ids(2, 30)
    monkeypatch.setattr(loss, "cpu_cross_entropy", lambda *given: rows.append(len(given[0])) or cross_entropy(*given))
    tiny_model().train()(ids, labels=ids.masked_fill(torch.arange(30) < 25, -100))
    assert rows == [10]


def dropped(x, probability=0.1, **options):
    return ops.drop(nn.Dropout(probability), x, **options)


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.9])
def test_dropout_has_its_rate_and_no_correlation(probability):
    torch.manual_seed(0)
    count = 2**20
    first, second = (dropped(torch.ones(count), probability) for _ in range(2))
    assert_close(first.unique(), torch.tensor([0, 1 / (1 - probability)]))
    first, second = (
        ((part == 0).double() - probability) / (probability - probability**2) ** 0.5 for part in (first, second)
    )
    # Each of these is a standard normal variable if the draws are independent. The last holds every lag.
    across_calls = (first * second).sum() / count**0.5
    by_column = first.view(-1, 4096).sum(dim=0) / 16
    by_lag = torch.fft.irfft(torch.fft.rfft(first).abs().square())[1:] / count**0.5
    assert abs(first.sum() / count**0.5) < 4.5 and abs(across_calls) < 6
    assert abs(by_column.std() - 1) < 0.06 and abs(by_lag.std() - 1) < 0.06
    assert by_lag.abs().max() < (6 if probability >= 0.1 else 12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_with_a_residual_and_its_gradients(dtype):
    x, residual = torch.randn(1001, 9).to(dtype).T.requires_grad_(), torch.randn(9, 1001, requires_grad=True)
    torch.manual_seed(0)
    factors = dropped(torch.ones(9, 1001))
    torch.manual_seed(0)
    actual, expected, grad = (
        dropped(x, residual=residual, scale=0.7),
        residual + 0.7 * factors * x,
        torch.randn(9, 1001),
    )
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y, (x, residual), grad) for y in (actual, expected)), 1e-2)


def test_dropout_ignores_the_thread_count(set_threads):
    results = []
    for threads in (1, 3):
        set_threads(threads)
        torch.manual_seed(0)
        results.append(dropped(torch.ones(50_000)))
    assert torch.equal(*results)


@pytest.mark.parametrize("variant", ["default", "relative", "sparse", "experts"])
def test_checkpointing_repeats_every_dropout(variant):
    model, ids = tiny_model(**VARIANTS[variant], **dict.fromkeys(DROPOUTS, 0.2)).train(), random_ids(2, 40)

    def step(seed):
        torch.manual_seed(seed)
        return gradients(model, input_ids=ids, labels=ids)

    expected = step(0)
    model.gradient_checkpointing_enable()
    assert_close(step(0), expected, 1e-6)
    assert step(1)["loss"] != expected["loss"]


@pytest.mark.slow
def test_kernels_with_avx2_alone():
    if not {"avx2", "avx512f"} <= cpu_training.FEATURES:
        pytest.skip("there is no narrower path to try")
    masked = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+avx,+fma,+f16c"}
    files = [__file__, __file__.replace("cpu_training", "tiled_attention")]
    subprocess.run([sys.executable, "-m", "pytest", "-qx", *files], env=os.environ | masked, check=True)
