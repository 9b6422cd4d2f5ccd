"""Transformers' pipelines and lm-evaluation-harness, against stock GPT-2 with the same weights."""

import json

import pytest
import torch
from checkpoints import saved, small_tokenizer
from helpers import assert_close, stock_twin, tiny_model
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, pipeline

TEXTS = ["the cat sat", "a", "the dog sat on the mat, and the cat did not"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Ours, and stock GPT-2."""
    tokenizer = small_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    model = tiny_model(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=0)
    return [str(saved(each, tmp_path_factory.mktemp("model"), tokenizer)) for each in (model, stock_twin(model))]


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    ("task", "auto"),
    [
        ("text-classification", AutoModelForSequenceClassification),
        ("token-classification", AutoModelForTokenClassification),
    ],
)
def test_classification(folders, task, auto, batch_size, tmp_path):
    ours, stock = (auto.from_pretrained(folder, num_labels=3, pad_token_id=0) for folder in folders)
    getattr(stock, "classifier", getattr(stock, "score", None)).load_state_dict(ours.score.state_dict())
    actual = pipeline(task, str(saved(ours, tmp_path)), tokenizer=folders[0], device="cpu")(
        TEXTS, batch_size=batch_size
    )
    expected = pipeline(task, stock, tokenizer=folders[1], device="cpu")(TEXTS)
    if task == "token-classification":
        actual, expected = ([token for text in result for token in text] for result in (actual, expected))
    assert actual and actual == [found | {"score": pytest.approx(found["score"], abs=1e-4)} for found in expected]


def test_feature_extraction(folders):
    ours, stock = (
        pipeline("feature-extraction", folder, device="cpu")(TEXTS, return_tensors=True) for folder in folders
    )
    assert_close(ours, stock)


def test_text_generation_in_batches(folders):
    ours, stock = (pipeline("text-generation", folder, device="cpu") for folder in folders)
    options = {"max_new_tokens": 12, "do_sample": False}
    ours.tokenizer.padding_side = "left"
    assert ours(TEXTS, batch_size=3, **options) == stock(TEXTS, **options)


def test_lm_evaluation_harness_gives_stock_gpt2s_scores(folders, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    rows = [{"text": text, "endings": [" the cat", " on", " a mat"], "answer": i} for i, text in enumerate(TEXTS)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    source = {"data_files": {"test": str(tmp_path / "rows.json")}, "cache_dir": str(tmp_path)}
    shared = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "text"}
    kinds = {
        "multiple_choice": {"doc_to_choice": "endings", "doc_to_target": "answer"},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {"doc_to_target": "text", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12}},
    }

    def evaluate(folder):
        tasks = [shared | options | {"task": kind, "output_type": kind} for kind, options in kinds.items()]
        found = lm_eval.simple_evaluate(
            "hf", {"pretrained": folder}, tasks, batch_size=2, device="cpu", bootstrap_iters=0
        )
        answers = {kind: [sample["filtered_resps"] for sample in found["samples"][kind]] for kind in kinds}
        return found["results"], answers

    (scores, answers), (stock_scores, stock_answers) = map(evaluate, folders)
    assert answers.pop("generate_until") == stock_answers["generate_until"]
    for kind in answers:
        assert_close(torch.tensor(answers[kind]), torch.tensor(stock_answers[kind]))
    for kind, metric in zip(kinds, ("acc,none", "byte_perplexity,none", "exact_match,none"), strict=True):
        assert scores[kind][metric] == pytest.approx(stock_scores[kind][metric], rel=1e-4)
