"""`convert` and `push`, stopped by a signal or by a failing Hub: nothing is lost, and a second run completes."""

import os
import signal
import time

import pytest
from checkpoints import assert_same_logits, contents, loaded, our_model, saved, small_tokenizer, stock_model
from cli.capped import Capped
from stand_in_hub import TOKEN, Handler

from gpt2b_cli import main
from modeling_gpt2b.folders import STAGING_PREFIX

SIGNALS = pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
WRITING, MOVING_IN = "modeling_gpt2b.conversion.writing.save_file", "pathlib.Path.replace"


def visible(folder):
    return {path: data for path, data in contents(folder).items() if not str(path).startswith(STAGING_PREFIX)}


def assert_no_token(*things):
    for thing in things:
        files = thing if isinstance(thing, dict) else {"the output": thing.encode()}
        assert [name for name, data in files.items() if data and TOKEN.encode() in data] == []


@SIGNALS
@pytest.mark.parametrize(
    ("words", "moment"),
    [("model out", WRITING), ("model model --overwrite", WRITING), ("model model --overwrite", MOVING_IN)],
)
def test_a_stopped_conversion(words, moment, number, status, hub, tmp_path, monkeypatch):
    source = saved(stock_model("gpt2"), tmp_path / "model", small_tokenizer(), max_shard_size=100_000)
    before, target = contents(source), tmp_path / words.split()[1]
    found, output = Capped(f"convert {words}", tmp_path, hub, stop=(moment, number)).finish()
    assert (found, output.strip()) == (status, "")
    if moment == WRITING:
        assert visible(source) == before and (target == source or not visible(target))

    monkeypatch.chdir(tmp_path)
    assert main(["convert", *words.split()]) == 0
    assert loaded(target).config.model_type == "gpt2b" and visible(target) == contents(target)
    assert not list(target.glob("*-of-*"))
    assert_same_logits(loaded(target), stock_model("gpt2"))


@SIGNALS
def test_a_stopped_push(number, status, hub, tmp_path, monkeypatch):
    our_model(hidden_size=32).push_to_hub("me/model")
    folder = saved(our_model(), tmp_path / "model", small_tokenizer())
    before, published = contents(folder), hub.files("me/model")

    def stop_the_client(handler, oid):
        os.kill(run.process.pid, number)
        if number == signal.SIGINT:
            handler.send({})

    with monkeypatch.context() as patch:
        patch.setattr(Handler, "store", stop_the_client)
        run = Capped("push model me/model", tmp_path, hub)
        found, output = run.finish()
    assert (found, output.strip()) == (status, "")
    assert contents(folder) == before and hub.files("me/model") == published

    assert main(["push", str(folder), "me/model"]) == 0
    assert_same_logits(loaded("me/model"), our_model())
    assert_no_token(contents(tmp_path), hub.files("me/model"))


@pytest.fixture
def refused(hub, monkeypatch, capsys, caplog):
    """Runs a command while the Hub refuses some paths, and checks what it prints."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries

    def run(words, paths, status):
        hub.refusal = paths, status
        capsys.readouterr()
        assert main([str(word) for word in words]) == 1
        hub.refusal = None
        output = "".join(capsys.readouterr())
        assert f"gpt2b: error: The Hub answered {status}" in output.splitlines()[-1]
        assert_no_token(output, caplog.text)

    return run


@pytest.mark.parametrize("status", [401, 429, 500])
@pytest.mark.parametrize("paths", ["create", "preupload", "batch", "blobs", "commit"])
def test_a_refused_push(paths, status, refused, hub, tmp_path):
    folder = saved(our_model(), tmp_path / "model")
    before, words = contents(folder), ["push", str(folder), "me/model"]
    refused(words, paths, status)
    assert contents(folder) == before and hub.commits.get("me/model", [{}]) == [{}]
    assert main(words) == 0
    assert_same_logits(loaded("me/model"), our_model())
    assert_no_token(contents(tmp_path), hub.files("me/model"))


@pytest.mark.parametrize("status", [401, 429, 500])
@pytest.mark.parametrize("paths", ["/config.json", "safetensors", "tokenizer.json", "generation_config", "LICENSE"])
def test_a_refused_download_is_not_taken_for_a_missing_file(paths, status, refused, hub, tmp_path):
    source = saved(stock_model("gpt2"), tmp_path / "stock", small_tokenizer())
    files = {str(path): data for path, data in contents(source).items()} | {"LICENSE": b"The terms"}
    hub.commits["me/stock"], hub.private["me/stock"] = [files], True
    words = ["convert", "me/stock", str(tmp_path / "out")]
    refused(words, paths, status)
    assert not (tmp_path / "out").exists()
    assert main(words) == 0
    assert files.keys() <= set(os.listdir(tmp_path / "out"))
    assert_no_token(contents(tmp_path))


def test_a_token_in_the_wrong_place_is_not_quoted_back(hub, capsys):
    assert main(["train", "--token", TOKEN]) == 2
    assert_no_token("".join(capsys.readouterr()))


def test_a_cached_model_runs_while_the_hub_fails(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    small_tokenizer().push_to_hub("me/model")
    our_model().push_to_hub("me/model")
    for refusal in (None, (".", 500)):
        hub.refusal = refusal
        assert main(["generate", "me/model", "--prompt", "a", "--max-new-tokens", "1"]) == 0
