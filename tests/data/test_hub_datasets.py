"""`datasets` itself, against the stand-in Hub."""

import json
import re

import datasets
import pytest
from huggingface_hub import HfFileSystem
from stand_in_hub import Handler, hub  # noqa: F401

from modeling_gpt2b.data import DataError, ReadOptions, Source
from modeling_gpt2b.data.options import Tally


class DatasetHandler(Handler):
    """Serves the stand-in's repositories as datasets."""

    def answer(self):
        self.path = re.sub("^/datasets/", "/", self.path.replace("/api/datasets/", "/api/models/"))
        super().answer()

    do_GET = do_HEAD = answer

    def tree(self, repo, folder):
        if folder.strip("/"):
            return self.send({}, 404, {"X-Error-Code": "EntryNotFound"})
        return super().tree(repo, folder)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send([])


def rows(*texts):
    return "".join(json.dumps({"body": text}) + "\n" for text in texts).encode()


@pytest.fixture
def logs(hub, monkeypatch, tmp_path):  # noqa: F811
    hub.RequestHandlerClass = DatasetHandler
    hub.commits["me/logs"], hub.private["me/logs"] = [{"train.jsonl": rows(*"abc"), "test.jsonl": rows("d")}], False
    for name, value in {"HF_ENDPOINT": hub.url, "HF_DATASETS_CACHE": tmp_path, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(datasets.config, name, value)
    for name in ("HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"):  # these two would call other servers
        monkeypatch.setattr(datasets.config, name, False)
    monkeypatch.setattr(datasets.config, "HUB_DATASETS_URL", hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}")
    HfFileSystem.clear_instance_cache()
    return hub.commits["me/logs"]


def read(name, **options):
    return [example.text for example in Source([name], ReadOptions(text_column="body", **options)).examples(Tally())]


def test_a_dataset_is_streamed_by_name(logs):
    assert read("me/logs") == ["a", "b", "c"] and read("me/logs::test") == ["d"]
    assert len(read("me/logs", max_documents=2)) == 2
    with pytest.raises(DataError, match="no split 'dev'"):
        read("me/logs::dev")
    with pytest.raises(DataError, match="me/typo is no file or folder"):
        read("me/typo")


def test_a_new_commit_is_new_data(logs):
    before = Source(["me/logs"]).fingerprint()
    assert Source(["me/logs"]).fingerprint() == before
    logs.append({"train.jsonl": rows("z")})
    assert Source(["me/logs"]).fingerprint() != before
