"""A planted wrong kernel is noticed, named once, and leaves right results."""

import pytest
import torch
from helpers import DEVICE, assert_near, gradients, random_ids, tiny_model
from transformers import AutoModelForCausalLM

from modeling_gpt2b import GPT2BQuantizationConfig, backends, kernel_checks, loss, ops, self_check, tiled_attention
from modeling_gpt2b import training_ops as with_grad
from modeling_gpt2b.self_check import SelfCheck
from modeling_gpt2b.training import compression, optimizers

IDS = random_ids(2, 80)
CPU = torch.device("cpu")
SHAPE = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "intermediate_size": 1024}
CHECKS = [value for value in vars(kernel_checks).values() if isinstance(value, SelfCheck)]
CHECKS += [optimizers._optimizer_kernel, compression._activation_compression]


@pytest.fixture(autouse=True)
def no_kernel_steps_aside(monkeypatch, tmp_path):
    """In place of the usual guard: a machine on which nothing has been checked."""
    for check in CHECKS:
        monkeypatch.setattr(check, "passed", set())
        monkeypatch.setattr(check, "failed", set())
    record = self_check._record
    monkeypatch.setattr(self_check, "_record", lambda *key: tmp_path / "records" / record(*key).name)


def use(model):
    """Logits from decoding, and gradients."""
    ids = IDS.to(model.device)
    output = model.generate(ids[:, :20], max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    learned = gradients(model.train(), input_ids=ids, labels=ids)
    return torch.stack(output.logits).cpu(), torch.cat([part.flatten() for part in learned.values()]).cpu()


def assert_right(device="cpu", **options):
    for ours, exact in zip(use(tiny_model(**options).to(device)), use(tiny_model(**options).double()), strict=True):
        assert_near(ours, exact.float(), slack=3)


def plant(monkeypatch, owner, name, fault):
    kernel = getattr(owner, name)

    def wrong(*args, **kwargs):
        if fault == "does not compile":
            raise TypeError("Intrinsic has\nincorrect argument type")
        result = kernel(*args, **kwargs)
        changed = args[1] if result is None else result if isinstance(result, torch.Tensor) else result[0]
        changed.detach().mul_(1.1)
        return result

    monkeypatch.setattr(owner, name, staticmethod(wrong) if isinstance(owner, type) else wrong)


@pytest.mark.parametrize("fault", ["disagrees", "does not compile"])
@pytest.mark.parametrize(
    ("owner", "name", "family", "options"),
    [
        (ops, "cpu_project", "inference matmul", {}),
        (ops, "cpu_mix_experts", "expert matmul", {"num_experts": 4}),
        (backends, "cpu_store_and_attend", "decoding attention", {}),
        (tiled_attention, "cpu_forward_pass", "masked attention", SHAPE),
        (with_grad.Linear, "forward", "training matmul", SHAPE),
        (loss, "cpu_cross_entropy", "cross entropy kernel", {}),
        (loss._HeadAndLoss, "forward", "chunked loss", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_kernel_steps_aside(monkeypatch, messages, owner, name, family, options, fault):
    plant(monkeypatch, owner, name, fault)
    assert_right(**options)
    assert len(messages) == 1 and family in messages[0] and "\n" not in messages[0]


@pytest.mark.parametrize("options", [{"hidden_act": "silu"}, {"hidden_act": "relu"}, {"norm_type": "rmsnorm"}])
def test_the_models_own_activation_and_norm_are_checked(monkeypatch, messages, options):
    def knows_only_the_defaults(x, projections, norm, activation, residual, kernel=ops.cpu_project):
        return kernel(x, projections, norm and norm._replace(centered=True), activation and "gelu", residual)

    monkeypatch.setattr(ops, "cpu_project", knows_only_the_defaults)
    assert_right()
    assert not messages
    assert_right(**options)
    assert len(messages) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("owner", "name"), [(ops, "gpu_project"), (backends, "gpu_store_and_attend"), (loss, "gpu_cross_entropy")]
)
def test_a_wrong_gpu_kernel_steps_aside(monkeypatch, messages, owner, name):
    plant(monkeypatch, owner, name, "disagrees")
    assert_right(DEVICE)
    assert len(messages) == 1 and "cuda" in messages[0]


def test_a_wrong_integer_kernel_leaves_a_quantized_model_right(monkeypatch, messages, tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", quantization_config=GPT2BQuantizationConfig("int4")
    )
    plant(monkeypatch, ops, "cpu_project", "disagrees")
    output = model.generate(IDS[:, :5], max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    assert_near(output.logits[-1], model.dequantize()(output.sequences).logits[:, -2].detach(), torch.bfloat16)
    assert len(messages) == 1


def test_wrong_training_helpers_step_aside(monkeypatch, messages):
    monkeypatch.setattr(optimizers, "adamw_8bit", lambda *_: None)
    monkeypatch.setattr(compression, "expand_groups", lambda codes, scales, values, *_: values.zero_())
    plant(monkeypatch, with_grad.Dropout, "forward", "disagrees")
    weight = torch.nn.Parameter(torch.zeros(64))
    weight.grad = torch.ones(64)
    optimizers.CompactAdamW([weight], lr=0.1, betas=(0.9, 0.95), eps=1e-8).step()
    assert_near(weight, torch.full((64,), -0.1))
    groups = torch.randn(8, 32)
    assert_near(compression.expand(*compression.compress(groups), groups.dtype), groups, torch.bfloat16)
    assert ops.drop(torch.nn.Dropout(0.5), torch.ones(2**13)).unique().tolist() == [0, 2]
    assert len(messages) == 3


def test_right_kernels_pass_once_for_each_machine_and_leave_the_random_state_alone(monkeypatch, messages):
    def run():
        model = tiny_model(**SHAPE).to(DEVICE)
        states = torch.get_rng_state, *([torch.cuda.get_rng_state] * (DEVICE == "cuda"))
        before = [state() for state in states]
        with torch.autocast(DEVICE, torch.bfloat16):
            gradients(model.train(), input_ids=IDS.to(DEVICE), labels=IDS.to(DEVICE))
        use(model.eval())
        assert all(torch.equal(state(), old) for state, old in zip(states, before, strict=True))
        return {check.name for check in CHECKS if check.passed}

    assert {"inference matmul", "decoding attention", "masked attention", "chunked loss"} <= (checked := run())
    for check in CHECKS:  # as in a new process
        check.passed.clear()
        monkeypatch.setattr(check, "check", None)
    assert run() - {"cross entropy kernel"} == checked - {"cross entropy kernel"} and not messages


def test_a_pass_is_recorded_for_this_code_and_toolchain_only(monkeypatch):
    from modeling_gpt2b import cpu_runtime

    names = {self_check._record("loss", (CPU, torch.float32)), self_check._record("loss", (CPU, torch.bfloat16))}
    monkeypatch.setattr(cpu_runtime, "FEATURES", {"another"})
    names.add(self_check._record("loss", (CPU, torch.float32)))
    monkeypatch.setattr(self_check, "_source_hash", lambda: "edited")
    assert len(names | {self_check._record("loss", (CPU, torch.float32))}) == 4
