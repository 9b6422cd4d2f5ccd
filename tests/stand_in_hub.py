"""A local server that answers the real Hub client, and a fixture that points the client at it."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
import pytest
import transformers.utils.hub
import yaml
from huggingface_hub import constants

TOKEN = "hf_standInTokenThatMustNeverLeak"
DROP = "drop"
REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


class Hub(ThreadingHTTPServer):
    """`commits[repo]` lists each commit's files.

    `refusal`, a (path pattern, status) pair, makes requests fail. With the status DROP they get no answer.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.private, self.blobs, self.refusal = {}, {}, {}, None

    def files(self, repo):
        return self.commits[repo][-1]

    def head(self, repo):
        return hashlib.sha1(f"{self.url} {repo} {len(self.commits[repo])}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        if self.server.refusal and re.search(self.server.refusal[0], path):
            status = self.server.refusal[1]
            return None if status == DROP else self.send({"error": "Refused"}, status)
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send({"error": "Invalid credentials"}, 401)
        for pattern, route in {
            "/api/repos/create": self.create,
            "/api/validate-yaml": self.validate,
            f"/api/models/{REPO}/preupload/.*": self.preupload,
            f"/api/models/{REPO}/commit/.*": self.commit,
            f"/api/models/{REPO}/tree/[^/]*(?P<folder>.*)": self.tree,
            f"/api/models/{REPO}(/revision/.*)?": self.info,
            rf"/{REPO}\.git/info/lfs/objects/batch": self.batch,
            "/blobs/(?P<oid>.*)": self.store,
            f"/{REPO}/resolve/[^/]*/(?P<name>.*)": self.resolve,
        }.items():
            if found := re.fullmatch(pattern, path):
                if "repo" in found.groupdict() and found["repo"] not in self.server.commits:
                    return self.send({}, 404, {"X-Error-Code": "RepoNotFound"})
                return route(**found.groupdict())
        return self.send({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass

    def send(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def create(self):
        request = json.loads(self.body)
        repo = f"{request.get('organization') or 'me'}/{request['name']}"
        status = 409 if repo in self.server.commits else 200
        self.server.commits.setdefault(repo, [{}])
        self.server.private.setdefault(repo, bool(request.get("private")) or request.get("visibility") == "private")
        self.send({"url": f"{self.server.url}/{repo}"}, status)

    def validate(self):
        header = re.match(r"---\r?\n(.*?)\n---", json.loads(self.body)["content"], re.DOTALL)
        self.send({}, 200 if header is None or isinstance(yaml.safe_load(header[1]), dict) else 400)

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".bin", ".gguf")) else "regular" for path in paths}
        self.send({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        objects = [
            blob | {"actions": {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}} for blob in objects
        ]
        self.send({"transfer": "basic", "objects": objects})

    def store(self, oid):
        self.server.blobs[oid] = self.body
        self.send({})

    def commit(self, repo):
        files = dict(self.server.files(repo))
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "file", value:
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value:
                    files[value["path"]] = self.server.blobs[value["oid"]]
                case "deletedFile", value:
                    del files[value["path"]]
        self.server.commits[repo].append(files)
        head = self.server.head(repo)
        self.send({"commitUrl": f"{self.server.url}/{repo}/commit/{head}", "commitOid": head})

    def tree(self, repo, folder):
        files = {name: data for name, data in self.server.files(repo).items() if f"/{name}".startswith(f"{folder}/")}
        self.send([{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()])

    def info(self, repo):
        siblings = [{"rfilename": name} for name in self.server.files(repo)]
        about = {"id": repo, "sha": self.server.head(repo), "private": self.server.private[repo], "tags": []}
        self.send(about | {"siblings": siblings})

    def resolve(self, repo, name):
        headers = {"X-Repo-Commit": self.server.head(repo)}
        if (content := self.server.files(repo).get(name)) is None:
            return self.send({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.send(content, 200, headers | {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'})


def publish(hub, repo, folder):
    """Put a folder's files on the stand-in, as they are."""
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hub.commits[repo], hub.private[repo] = [files], False


def log_in(url, home, monkeypatch):
    """Point this process and its children at the stand-in, with `home` for their cache."""
    variables = {"HF_ENDPOINT": url, "HF_HOME": home, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": 1}
    for name, value in (variables | {"HF_HUB_OFFLINE": 0, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    # The client read those variables when it was imported.
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The stand-in, with this process and its children logged in to it."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    log_in(server.url, tmp_path / "hf", monkeypatch)
    yield server
    server.shutdown()
    server.server_close()
