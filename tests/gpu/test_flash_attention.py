"""Our calls to flash-attn, against a stand-in that has its signature and follows its documented conventions."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from helpers import VARIANTS, assert_close, cache_of, gradients, packed, padded, random_ids, tiny_model

from modeling_gpt2b import GPT2BModel

FLASH = "flash_attention_2"
ROWS = [random_ids(1, length, seed=length)[0] for length in (17, 6, 11)]
BATCHES = {"plain": {"input_ids": random_ids(2, 9)}, "packed": packed(ROWS)}
BATCHES |= {side: padded(ROWS, side) for side in ("left", "right")}


@pytest.fixture
def calls(monkeypatch):
    calls = []

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    ):  # fmt: skip
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32 and q.stride(-1) == k.stride(-1) == 1
        assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
        assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
        # With one query at most, it reshapes grouped queries as if every segment had one.
        assert max_seqlen_q > 1 or len(q) == len(cu_seqlens_q) - 1
        assert alibi_slopes is None or alibi_slopes.dtype == torch.float32
        calls.append({"tokens": len(q), "dropout": dropout_p})
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        outputs = []
        for (q0, q1), (k0, k1) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
            behind = torch.arange(q0 - q1, 0)[:, None] - torch.arange(k0 - k1, 0)  # the last query meets the last key
            left, right = window_size[0], 0 if causal else window_size[1]
            hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
            scores = torch.einsum("qhd,khd->hqk", q[q0:q1], k[k0:k1]) * softmax_scale
            if alibi_slopes is not None:
                scores = scores - alibi_slopes[:, None, None] * behind.abs()
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v[k0:k1]))
        return torch.cat(outputs)

    def build(**options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            return tiny_model(attn_implementation=FLASH, **options)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))
    return SimpleNamespace(made=calls, build=build)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("layout", BATCHES)
def test_gradients_equal_eager_attentions(name, layout, calls):
    batch = BATCHES[layout] | {"labels": BATCHES[layout]["input_ids"]}
    expected = gradients(tiny_model(attn_implementation="eager", **VARIANTS[name]).train(), **batch)
    assert_close(gradients(calls.build(**VARIANTS[name]).train(), **batch), expected)
    # What flash-attn cannot express takes the default back end's route.
    assert len(calls.made) == (0 if name in ("relative", "sparse") else 2)


@pytest.mark.parametrize("name", ["default", "alibi", "sliding"])
@torch.no_grad()
def test_queries_behind_a_cache(name, calls):
    model, (ids, mask), cache, pieces = calls.build(**VARIANTS[name]), BATCHES["left"].values(), None, []
    for start, end in pairwise((0, 8, 13, 14, 17)):
        output = model(ids[:, start:end], mask[:, :end], past_key_values=cache)
        pieces, cache = [*pieces, output.logits], cache_of(output)
    assert_close(torch.cat(pieces, dim=1)[mask.bool()], tiny_model(**VARIANTS[name])(ids, mask).logits[mask.bool()])
    assert len(calls.made) == 8


def test_an_encoder(calls):
    options, (ids, mask) = {"cls": GPT2BModel, "is_causal": False, **VARIANTS["alibi"]}, BATCHES["right"].values()
    assert_close(calls.build(**options)(ids, mask)[0][mask.bool()], tiny_model(**options)(ids, mask)[0][mask.bool()])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_removed_and_dropout_is_for_training_only(side, calls):
    model = calls.build(attention_dropout=0.25, num_hidden_layers=1)
    model(**BATCHES[side]), model.train()(**BATCHES[side])
    assert calls.made == [{"tokens": 34, "dropout": 0.0}, {"tokens": 34, "dropout": 0.25}]


def test_asking_for_it_without_the_package_or_a_gpu(monkeypatch):
    model = tiny_model()
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    for ask in (lambda: tiny_model(attn_implementation=FLASH), lambda: model.set_attn_implementation(FLASH)):
        with pytest.raises(ImportError, match=r"flash-attn.*sdpa"):
            ask()
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=None))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=r"CUDA GPU.*sdpa"):
        model.set_attn_implementation(FLASH)
    assert model.config._attn_implementation == "sdpa"
