"""The study runner."""

import json
import math
import statistics
from pydoc_data.topics import topics

import pytest
import torch
from pytest import approx

from modeling_gpt2b import GPT2BForCausalLM
from modeling_gpt2b.diagnostics import Study, plot_study, run_study
from modeling_gpt2b.diagnostics.study_results import Run


@pytest.fixture
def study(tmp_path):
    (tmp_path / "text.txt").write_text(topics["compound"], encoding="utf-8")
    usual = {"tokenizer": 300, "steps": 6, "batch_size": 4, "length": 16, "evaluations": 2, "held_out_tokens": 128}
    usual |= {"seeds": [0], "cache_dir": tmp_path / "cache", "base": {"num_hidden_layers": 1, "learning_rate": 1e-2}}
    return lambda grid, **options: run_study(tmp_path / "text.txt", grid, **usual | options)


@pytest.fixture
def calls():
    """Each model's calls, as (is training, batch)."""
    seen = {}

    def keep(module, args, kwargs, output):
        if isinstance(module, GPT2BForCausalLM):
            seen.setdefault(module, []).append((module.training, kwargs))

    with torch.nn.modules.module.register_module_forward_hook(keep, with_kwargs=True):
        yield seen


def test_every_run_gets_the_same_batches_and_is_scored_on_held_out_text(study, calls):
    result = study({"norm_position": ["pre", "post"]}, widths=[16, 32], seeds=[3, 4], longer_lengths=[32])
    models = dict(calls)
    assert [(model.config.hidden_size, model.config.norm_position) for model in models] == [
        (width, position) for width in (16, 32) for position in ("pre", "post") for _ in range(2)
    ]
    orders = [[batch["input_ids"].tolist() for training, batch in made if training] for made in models.values()]
    assert len(orders[0]) == 6 and all(order == orders[0] for order in orders)
    assert len({run.loss for run in result.runs}) == 8

    run, (model, made) = result.runs[-1], list(models.items())[-1]
    longer = [batch for _, batch in made if batch["input_ids"].shape[1] > 16]
    logits = torch.cat([model(batch["input_ids"]).logits[:, :-1].flatten(0, 1) for batch in longer])
    targets = torch.cat([batch["labels"][:, 1:].flatten() for batch in longer])
    assert run.by_length[32] == approx(torch.nn.functional.cross_entropy(logits, targets).item(), rel=1e-4)
    assert list(run.by_step) == [3, 6] and run.by_step[6] == run.loss < math.log(300)

    losses = [run.loss for run in result.where(norm_position="post", hidden_size=32).runs]
    mean, deviation = statistics.mean(losses), statistics.stdev(losses)
    assert (
        f"| norm_position=post, hidden_size=32 | {run.parameters:,} | 2 | {mean:.3f} ± {deviation:.3f} |"
        in result.table()
    )
    axis = plot_study(result, by="hidden_size").axes[0]
    line, _, (bars,) = axis.containers[1]
    assert line.get_ydata()[1] == approx(mean)
    assert bars.get_segments()[1][:, 1] == approx([mean - deviation, mean + deviation])


@pytest.mark.filterwarnings("ignore:Step .* is skipped")
def test_results_resume_and_a_diverged_run_is_a_result(study, calls, tmp_path):
    path, wild = tmp_path / "results.json", {"learning_rate": 1e30, "max_nonfinite_steps": 2}
    first = study([{}], results=path)
    both = study([{}, wild], results=path)
    assert len(calls) == 2 and both.runs[0] == first.runs[0] == study([{}]).runs[0]
    assert "| diverged |" in both.table() and Study.load(path).table() == both.table()
    plot_study(both)._repr_png_()
    assert study([{}], results=path, steps=5).runs[0].loss != first.runs[0].loss


def test_the_first_format_still_opens(tmp_path):
    run = {"key": "k", "variant": {"qk_norm": True}, "seed": 0, "parameters": 5}
    stored = {"study_format": 1, "runs": [run | {"by_step": {"10": 2.5}, "by_length": {"64": 2.5}}]}
    (tmp_path / "old.json").write_text(json.dumps(stored))
    assert Study.load(tmp_path / "old.json").runs == [Run(**run, by_step={10: 2.5}, by_length={64: 2.5})]
    (tmp_path / "new.json").write_text(json.dumps(stored | {"study_format": 2}))
    with pytest.raises(ValueError, match="Upgrade"):
        Study.load(tmp_path / "new.json")


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"norm_position": "pre"}, {}, "list of values"),
        ({"norm_position": []}, {}, "no variant"),
        ({"norm_positon": ["pre"]}, {}, "nearest is `norm_position`"),
        ({"norm_position": ["pre", "after"]}, {}, "one of pre, post"),
        ({"learning_rate": [1e-3, -1]}, {}, "learning_rate"),
        ({"seed": [1, 2]}, {}, "Use `seeds`"),
        ({"hidden_size": [16]}, {"widths": [32]}, "not as both"),
        ({"vocab_size": [300, 100]}, {}, "vocabulary has 100"),
        ({"max_position_embeddings": [16]}, {"longer_lengths": [32]}, "longer_lengths"),
        ({}, {"seeds": [1, 1]}, "none twice"),
        ({}, {"steps": 0}, "steps"),
        ({}, {"longer_lengths": [100_000]}, "too few"),
    ],
)
def test_mistakes_are_named_before_any_run(study, calls, grid, options, message):
    with pytest.raises(ValueError, match=message):
        study(grid, **options)
    assert not calls


def test_another_file_is_not_replaced_by_results(study, tmp_path):
    with pytest.raises(ValueError, match="does not hold a study"):
        study({}, results=tmp_path / "text.txt")
    assert (tmp_path / "text.txt").read_text("utf-8") == topics["compound"]
