"""A file that could not be fetched is never taken for absent, and what is in the cache works without the Hub."""

import time

import pytest
from checkpoints import CHAT_TEMPLATE, contents, loaded, our_model, saved, small_tokenizer
from huggingface_hub import constants, snapshot_download
from stand_in_hub import DROP, publish
from transformers import AutoTokenizer

from modeling_gpt2b.conversion import convert
from modeling_gpt2b.pretrained import load_model, load_tokenizer

NAME = "me/model"


@pytest.fixture(autouse=True)
def published(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    model = our_model()
    model.generation_config.eos_token_id = [0, 2]
    folder = saved(model, tmp_path / "source", small_tokenizer({"default": CHAT_TEMPLATE, "tool_use": "tools"}))
    (folder / "LICENSE-MODEL").write_text("The terms")
    publish(hub, NAME, folder)


@pytest.fixture(params=["no connection", "offline mode"])
def disconnect(request, hub, monkeypatch):
    def disconnect():
        hub.shutdown()
        hub.server_close()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline mode")

    return disconnect


@pytest.mark.parametrize(
    "paths", ["generation_config", "LICENSE", "tokenizer_config", "/chat_template", "tool_use", "/tree/", "/config"]
)
def test_a_conversion_stops(paths, hub, tmp_path):
    hub.refusal = paths, DROP
    with pytest.raises(ConnectionError, match="could not be reached"):
        convert(NAME, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("status", [DROP, 500])
@pytest.mark.parametrize(
    ("load", "paths"),
    [(loaded, "generation_config"), (load_model, "adapter_config"), (load_tokenizer, "/chat_template")],
)
def test_loading_stops(load, paths, status, hub):
    hub.refusal = paths, status
    with pytest.raises(OSError, match=f"The Hub .* for {paths.strip('/')}"):
        load(NAME)


def test_a_mirrors_plain_404_means_absent(hub, tmp_path):
    hub.refusal = "adapter_config|added_tokens|special_tokens_map", 404
    assert loaded(convert(NAME, tmp_path / "out").path).generation_config.eos_token_id == [0, 2]


@pytest.mark.parametrize(
    "fill_cache", [lambda: snapshot_download(NAME), lambda: (loaded(NAME), AutoTokenizer.from_pretrained(NAME))]
)
def test_a_cached_model_runs_without_the_hub(fill_cache, disconnect):
    fill_cache()
    disconnect()
    assert load_model(NAME).generation_config.eos_token_id == [0, 2]
    assert load_tokenizer(NAME).get_chat_template() == CHAT_TEMPLATE


def test_a_conversion_is_repeated_without_the_hub(disconnect, tmp_path):
    first = contents(convert(NAME, tmp_path / "first").path)
    disconnect()
    assert contents(convert(NAME, tmp_path / "second").path).keys() == first.keys()
    assert {"LICENSE-MODEL", "additional_chat_templates/tool_use.jinja"} <= set(map(str, first))


def test_a_cache_without_the_licence_is_not_converted(disconnect, tmp_path):
    snapshot_download(NAME, ignore_patterns="LICENSE*")
    disconnect()
    with pytest.raises(ConnectionError, match="LICENSE-MODEL"):
        convert(NAME, tmp_path / "out")
