"""Tiled attention, as a CPU kernel and as plain PyTorch, against eager attention."""

import pytest
import torch
from helpers import VARIANTS, assert_close, gradients, packed, padded, random_ids, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modeling_gpt2b import tiled_attention
from modeling_gpt2b.backends import eager_attention, sdpa_attention
from modeling_gpt2b.layout import PADDING, Tokens, read_layout
from modeling_gpt2b.masks import Mask, Pattern, cross_attention_mask
from modeling_gpt2b.positions import RELATIVE_REACH, ScoreBias, alibi_bias, look_up
from modeling_gpt2b.spans import spans_of
from modeling_gpt2b.tiled_attention import attend_in_tiles

KINDS = ["full_attention", "sliding_attention", "block_sparse_attention", "axial_attention"]


@pytest.fixture(scope="module", params=["kernel", "pytorch"])
def route(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "pytorch":
            patch.setattr(tiled_attention, "cpu_forward_pass", None)
            patch.setattr(tiled_attention, "TILE_QUERIES", 24)
        elif tiled_attention.cpu_forward_pass is None:
            pytest.skip("no CPU kernels here")
        yield request.param


def make_mask(pattern, batch, length, past=0, layout="plain", bias=None):
    slots = past + length
    real = positions = None
    if "holes" in layout:
        real = torch.rand(batch, slots) > 0.2
    if "left" in layout:
        real = torch.arange(slots) >= torch.randint(slots, (batch, 1))
    if "packed" in layout:
        index = torch.arange(slots).expand(batch, -1)
        positions = index - torch.where(torch.rand(batch, slots) < 0.02, index, 0).cummax(dim=1).values
    tokens = read_layout(torch.empty(batch, slots, 1), real, positions, None, pattern.causal).tokens
    return Mask(pattern, tokens.take(slice(past, None)), tokens, bias, aligned=True)


def make_inputs(mask, batch, heads=2, key_heads=2, head_dim=16, dtype=torch.float32):
    queries, keys = mask.queries.positions.shape[1], mask.keys.positions.shape[1]
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [torch.randn(batch, *shape, head_dim).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def compare(mask, inputs, tolerance=2e-4):
    """Outputs and gradients at real tokens. What a padding token computes means nothing."""
    real = 1 if mask.queries.documents is None else (mask.queries.documents != PADDING)[:, :, None, None]
    leaves = inputs + ([] if mask.bias is None or not mask.bias.values.requires_grad else [mask.bias.values])
    actual = attend_in_tiles(*inputs, mask, 0.3, 0.0)
    expected = eager_attention(*(part.float() for part in inputs), mask, 0.3, 0.0)[0]
    grad = torch.randn_like(actual) * real
    assert actual.isfinite().all()
    assert_close(actual.float() * real, expected * real, tolerance)
    assert_close(
        torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, leaves, grad.float()), tolerance
    )


@settings(max_examples=120)
@given(
    kind=st.sampled_from([*KINDS, "encoder"]),
    size=st.sampled_from([1, 3, 16, 50, 500]),
    global_tokens=st.sampled_from([0, 2, 70]),
    length=st.sampled_from([1, 17, 64, 131, 300]),
    past=st.sampled_from([0, 0, 5, 150]),
    layout=st.sampled_from(["plain", "left", "holes", "packed", "packed holes"]),
    bias=st.sampled_from([None, "alibi", "relative"]),
    heads=st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]),
    head_dim=st.sampled_from([1, 10, 32, 64, 80]),
    batch=st.integers(1, 3),
)
def test_matches_eager(route, kind, size, global_tokens, length, past, layout, bias, heads, head_dim, batch):
    torch.manual_seed(length + size)
    pattern = Pattern(causal=False) if kind == "encoder" else Pattern(kind, True, size, global_tokens)
    table = torch.randn(heads[0], 2 * RELATIVE_REACH + 1, requires_grad=True)
    bias = {None: None, "alibi": alibi_bias(heads[0], "cpu"), "relative": ScoreBias(table, look_up)}[bias]
    mask = make_mask(pattern, batch, length, past, layout, bias)
    compare(mask, make_inputs(mask, batch, *heads, head_dim))


@pytest.mark.parametrize("kind", KINDS)
def test_patterns_follow_their_formulas(kind):
    formulas = {
        "full_attention": lambda q, k: True,
        "sliding_attention": lambda q, k: q - k < 4,
        "block_sparse_attention": lambda q, k: q // 4 - k // 4 <= 1 or k < 3,
        "axial_attention": lambda q, k: q // 4 == k // 4 or q % 4 == k % 4,
    }
    seen = Pattern(kind, True, 4, 3).sees(torch.arange(30)[:, None], torch.arange(30))
    assert seen.tolist() == [[k <= q and formulas[kind](q, k) for k in range(30)] for q in range(30)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-2), (torch.float16, 5e-3)])
def test_half_precision(route, dtype, tolerance):
    torch.manual_seed(0)
    mask = make_mask(Pattern("axial_attention", True, 8), 2, 100, layout="left")
    compare(mask, make_inputs(mask, 2, 4, 2, dtype=dtype), tolerance)


def test_cross_attention(route):
    torch.manual_seed(0)
    real = torch.rand(2, 150) > 0.5
    for encoder_mask in (None, real):
        mask = cross_attention_mask(torch.empty(2, 70, 1), torch.empty(2, 150, 1), encoder_mask)
        compare(mask, make_inputs(mask, 2))


def test_a_row_without_keys_gives_zeros(route):
    mask = cross_attention_mask(torch.empty(2, 70, 1), torch.empty(2, 40, 1), torch.zeros(2, 40))
    inputs = make_inputs(mask, 2)
    output = attend_in_tiles(*inputs, mask, 1.0, 0.1)
    assert not any(part.any() for part in (output, *torch.autograd.grad(output.sum(), inputs)))


def test_huge_scores_stay_finite_and_nan_shows(route):
    torch.manual_seed(0)
    mask = make_mask(Pattern(), 1, 200)
    query, key, value = (part.detach() for part in make_inputs(mask, 1))
    expected = eager_attention(query * 100, key * 100, value, mask, 1.0, 0.0)[0]
    assert_close(attend_in_tiles(query * 100, key * 100, value, mask, 1.0, 0.0), expected, 2e-2)
    key[0, 0, 150, 0] = torch.nan
    broken = attend_in_tiles(query, key, value, mask, 1.0, 0.0).isnan().any(dim=-1)[0]
    assert broken[150:, 0].all() and not broken[:150].any() and not broken[:, 1].any()


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_acts_on_the_weights_in_both_passes(route, kind):
    """With the identity as values, the output is the dropped weights, which shows the mask."""
    torch.manual_seed(0)
    mask = make_mask(Pattern(kind, True, 20, 5), 2, 160)
    query, key, value = inputs = make_inputs(mask, 2, head_dim=160)

    def attend(value):
        torch.manual_seed(1)
        return attend_in_tiles(query, key, value, mask, 0.05, 0.25)

    weights = eager_attention(*inputs, mask, 0.05, 0.0)[1]
    kept = attend(torch.eye(160).expand_as(value)).transpose(1, 2) != 0
    seen = (weights > 0).sum()
    assert abs(kept.sum() / seen - 0.75) < 4 * (0.75 * 0.25 / seen) ** 0.5
    assert not torch.equal(kept[0], kept[1]) and not torch.equal(kept[:, 0], kept[:, 1])
    actual, expected = attend(value), ((weights * kept / 0.75) @ value).transpose(1, 2)
    grad = torch.randn_like(actual)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, inputs, grad))


def test_thread_count_changes_nothing():
    mask = make_mask(Pattern(), 1, 200)
    inputs, threads, results = make_inputs(mask, 1, 1, 1), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            output = attend_in_tiles(*inputs, mask, 0.3, 0.1)
            results.append((output, *torch.autograd.grad(output.sum(), inputs)))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, 1e-6)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_work_grows_with_the_pattern(kind):
    length = 20_000
    for spans in spans_of(make_mask(Pattern(kind, True, 128, 4), 1, length)):
        starts, stops = spans.starts.view(-1, 50), spans.stops.view(-1, 50)
        assert (stops.amax(dim=1) - starts.amin(dim=1)).max() < 400


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, *(part.numel() for part in tree_leaves(result) if torch.is_tensor(part)), 0)
        return result


def test_no_tokens_by_tokens_tensor(route):
    mask = make_mask(Pattern(), 1, 1024, bias=ScoreBias(torch.randn(2, 257, requires_grad=True), look_up))
    inputs = make_inputs(mask, 1)
    with LargestTensor() as largest:
        tiled_attention.tiled_attention(*inputs, mask, 0.3, 0.1).sum().backward()
    assert 0 < largest.size < 1024 * 1024 / 2


def test_a_mask_of_another_shape_is_not_given_to_the_kernel():
    mask = make_mask(Pattern("sliding_attention", True, 8), 1, 64)
    query, key, value = make_inputs(mask, 1)
    short = Mask(mask.pattern, mask.queries, Tokens(mask.keys.positions[:, :40], None))
    with pytest.raises(RuntimeError, match="size"):
        sdpa_attention(query, key, value, short, 1.0, 0.0)


def test_second_derivative_is_refused(route):
    mask = make_mask(Pattern(), 1, 40)
    inputs = make_inputs(mask, 1)
    with pytest.raises(RuntimeError, match="eager"):
        torch.autograd.grad(attend_in_tiles(*inputs, mask, 1.0, 0.0).sum(), inputs, create_graph=True)


@pytest.mark.parametrize("variant", ["default", "alibi", "relative", "sliding", "sparse"])
def test_models_train_as_with_eager_attention(route, variant):
    model, rows = tiny_model(**VARIANTS[variant]).train(), [random_ids(1, length, length)[0] for length in (70, 41)]
    for batch in (padded(rows, "left"), packed(rows)):
        batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
        model.set_attn_implementation("sdpa")
        actual = gradients(model, **batch)
        model.set_attn_implementation("eager")
        assert_close(actual, gradients(model, **batch))
