"""Sending a saved model to the Hub, in one commit."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import HfHubHTTPError

from .folders import weight_files
from .model_card import TOKENIZER_FILES, model_card, read_card

_REMEDIES = {
    401: "Log in with `hf auth login`, or set HF_TOKEN.",
    403: "Use a token that has the right to it.",
    429: "Too many requests: wait, then run this again.",
}


def hub_refusal(error: HfHubHTTPError, subject: str) -> OSError:
    """The Hub's answer in one line, with its remedy."""
    status = error.response.status_code
    remedy = _REMEDIES.get(status) or ("Run this again later." if status >= 500 else error.server_message or "")
    return OSError(f"The Hub answered {status} for {subject}. {remedy}")


def upload_model(
    files: Mapping[str, Path],
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    commit_description: str | None = None,
    tags: list[str] | None = None,
) -> CommitInfo:
    """Commit `files` (by their names in the repository) with a card, and delete weight files that they supersede."""
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and not api.repo_info(repo_id).private:  # create_repo leaves an existing repository as it is
        raise PermissionError(f"{repo_id} exists and is public. Make it private in its settings, or use another name.")
    if revision and not revision.startswith("refs/pr"):
        try:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        except HfHubHTTPError as error:
            if not (create_pr and error.response.status_code == 403):  # a pull request needs no right to write
                raise
    held = api.list_repo_files(repo_id, revision=revision)

    card = read_card(files["README.md"].parent) if "README.md" in files else ""
    config = json.loads(files["config.json"].read_bytes()) if "config.json" in files else {}
    if "provenance" in config:
        # What the owner wrote on the Hub outlives a push, unless they have written a card here too.
        is_unedited = not card or any(card == model_card(config, None, tokenizer) for tokenizer in (False, True))
        if is_unedited and "README.md" in held:
            card = read_card(Path(api.hf_hub_download(repo_id, "README.md", revision=revision)).parent)
        card = model_card(config, repo_id, any(name in TOKENIZER_FILES for name in [*files, *held]), card)
    if card and tags:
        tagged = ModelCard(card)
        tagged.data["tags"] = list(dict.fromkeys([*(tagged.data.get("tags") or []), *tags]))
        card = str(tagged)

    contents: dict[str, Path | bytes] = {**files, "README.md": card.encode(errors="replace")} if card else {**files}
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        CommitOperationAdd(name, content) for name, content in contents.items()
    ]
    if any(re.fullmatch(weight_files(), name) for name in files):
        superseded = [name for name in held if re.fullmatch(weight_files(), name) and name not in files]
        operations += [CommitOperationDelete(name) for name in superseded]
    return api.create_commit(
        repo_id,
        operations,
        commit_message=commit_message or "Upload model",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )
