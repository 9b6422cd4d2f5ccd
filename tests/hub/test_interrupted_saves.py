"""A save is stopped at each of its steps in turn. The folder then holds the old model or the new one, or is refused."""

import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import assert_same_logits, contents, loaded, our_model, saved, stock_model, untrained_model
from transformers import AutoModelForCausalLM, GPT2LMHeadModel

from gpt2b_cli import main
from modeling_gpt2b import GPT2BForCausalLM
from modeling_gpt2b.file_names import MODEL_FILES
from modeling_gpt2b.folders import STAGING_PREFIX, UNSAVED_PREFIX, finish_save, remove_abandoned, staged_folder

OLD = ["config.json", "adapter_config.json", "model.safetensors", "tokenizer.json", "additional_chat_templates/a.jinja"]
NEW = ["config.json", "model-00001-of-00001.safetensors", "tokenizer.json", "additional_chat_templates/b.jinja"]


def fill(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_new(folder):
    with staged_folder(folder, MODEL_FILES) as staging:
        fill(staging, NEW, "new")


def visible(folder):
    return {path: data for path, data in contents(folder).items() if not str(path).startswith("_gpt2b")}


def before_each_change(patch, action):
    """Calls `action(target)` before each rename and removal."""
    for name in ("replace", "rename", "unlink", "rmdir"):
        real = getattr(os, name)
        patch.setattr(os, name, lambda *paths, real=real, **options: (action(paths[-1]), real(*paths, **options))[1])


def states_during(save, folder, monkeypatch, when=lambda target: True):
    """Copies of the folder, as a kill at each moment would have left it."""
    copies = []

    def copy(target):
        if when(str(target)):
            copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))

    with monkeypatch.context() as patch:
        before_each_change(patch, copy)
        save()
    return copies


@pytest.mark.parametrize("old_names", [OLD, []])
def test_a_kill_at_any_moment(old_names, tmp_path, monkeypatch):
    folder = fill(tmp_path / "model", [*old_names, "notes.txt"], "old")
    old = contents(folder)
    copies = states_during(lambda: write_new(folder), folder, monkeypatch)
    new = contents(folder)
    assert new == contents(fill(fill(tmp_path / "expected", NEW, "new"), ["notes.txt"], "old")) and len(copies) > 5
    for killed in copies:
        if visible(killed) not in (old, new):
            assert any("interrupted" in path.read_text() for path in killed.glob("*config.json"))
            finish_save(killed)
            assert visible(killed) == new
        remove_abandoned(killed)
        assert contents(killed) in (old, new)


@pytest.mark.parametrize("lasts", [False, True])
def test_a_failure_of_any_rename_loses_nothing(lasts, tmp_path, monkeypatch):
    new, replace = contents(fill(tmp_path / "new", NEW, "new")), os.replace
    for failing in itertools.count():
        folder, calls = fill(tmp_path / str(failing), OLD, "old"), itertools.count()
        old = contents(folder)

        def fail(source, target, failing=failing, calls=calls):
            if (call := next(calls)) == failing or (lasts and call > failing):
                raise OSError(errno.EACCES, "The file is in use")
            replace(source, target)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "replace", fail)
                write_new(folder)
            break
        except OSError as error:
            assert "in use" in str(error) and "Close any program" in str(error)
        if lasts and failing:  # going back failed too
            finish_save(folder)
        else:
            assert visible(folder) == old
            assert [contents(kept) for kept in folder.glob(f"{UNSAVED_PREFIX}*")] == [new]
            write_new(folder)
        assert contents(folder) == new
    assert failing > len(NEW)


def test_every_loader_refuses_a_mixture_with_the_remedy(tmp_path, monkeypatch):
    folder = saved(untrained_model(), tmp_path / "model", max_shard_size=100_000)
    new = our_model()
    (killed,) = states_during(
        lambda: new.save_pretrained(folder, max_shard_size=100_000),
        folder,
        monkeypatch,
        lambda target: target.startswith(str(folder / "model-00002")),
    )
    for loader in (AutoModelForCausalLM, GPT2BForCausalLM, GPT2LMHeadModel):
        with pytest.raises((OSError, ValueError), match="To finish it, run: gpt2b inspect"):
            loader.from_pretrained(killed)
    assert main(["inspect", str(killed)]) == 0
    assert_same_logits(loaded(killed), new)
    assert contents(killed) == contents(folder)


def test_a_finished_move_does_not_undo_what_was_saved_since(tmp_path, monkeypatch):
    folder = fill(tmp_path / "model", ["config.json"], "old")
    (killed,) = states_during(lambda: write_new(folder), folder, monkeypatch, str(folder / "tokenizer.json").__eq__)
    before = visible(saved(stock_model("gpt2"), killed))
    remove_abandoned(killed)
    assert contents(killed) == before


def test_a_move_that_the_first_release_left_is_finished(tmp_path):
    staging = fill(fill(tmp_path, ["config.json", "model.safetensors"], "old") / f"{STAGING_PREFIX}a", NEW, "new")
    (staging / ".outdated").write_text("model.safetensors")
    with pytest.raises(OSError, match="interrupted"):
        GPT2BForCausalLM.from_pretrained(tmp_path)
    finish_save(tmp_path)
    assert {str(path): data for path, data in contents(tmp_path).items() if data} == dict.fromkeys(NEW, b"new")


def test_a_save_clears_what_killed_ones_left_and_spares_a_live_one(tmp_path):
    fill(tmp_path / f"{STAGING_PREFIX}dead", ["new/model.safetensors"], "half")
    with staged_folder(tmp_path) as live:
        (live / "report.html").touch()
        our_model().save_pretrained(tmp_path)
    assert (tmp_path / "report.html").exists() and not list(tmp_path.glob("_gpt2b*"))


def test_saves_at_the_same_time_do_not_mix(tmp_path):
    def save(text):
        for _ in range(10):
            remove_abandoned(tmp_path)
            with staged_folder(tmp_path, MODEL_FILES) as staging:
                fill(staging, NEW, text)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save, "abc"))
    assert len({data for data in contents(tmp_path).values() if data}) == 1
