"""Sending a saved model to the Hub, in one commit."""

import json
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import HfHubHTTPError

from .file_names import ADAPTER_FILES, TOKENIZER_FILES, VOCABULARY_FILES, matching, replaced_by_model, weight_files
from .model_card import (
    adapter_card,
    has_chat_template,
    has_owners_text,
    is_blank_form,
    model_card,
    public_name,
    read_card,
    with_generated_part,
)
from .stored_files import read_json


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
    """Commit `files` (by their names in the repository) with a card, and delete the files that they supersede."""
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

    superseded = _superseded(files, held)
    kept = set(held) - set(superseded) - set(files)

    def folder_with(name: str) -> Path | None:
        """Where to read a file that the repository will hold."""
        if name in kept:
            return Path(api.hf_hub_download(repo_id, name, revision=revision)).parent
        return files[name].parent if name in files else None

    contents: dict[str, Path | bytes] = {**files}
    card = read_card(files["README.md"].parent) if "README.md" in files else ""
    # What the owner wrote on the Hub outlives a push, unless they have written a card here too.
    published = ""
    if "README.md" in held and not has_owners_text(card):
        published = read_card(Path(api.hf_hub_download(repo_id, "README.md", revision=revision)).parent)
    config = read_json(files["config.json"]) if "config.json" in files else {}
    if "provenance" in config:
        has_tokenizer = any(name in VOCABULARY_FILES for name in [*files, *kept])
        settings = folder_with("chat_template.jinja") or folder_with("tokenizer_config.json")
        is_chat = bool(settings and has_chat_template(settings))
        card = model_card(config, repo_id, has_tokenizer, published or card, is_chat)
    elif "adapter_config.json" in files and (not card or is_blank_form(card)):
        card = adapter_card(read_json(files["adapter_config.json"]), [], published or card)
    elif card and published:
        card = with_generated_part(published, card)
    if "adapter_config.json" in files:
        adapter = read_json(files["adapter_config.json"])
        if base := adapter.get("base_model_name_or_path"):  # a local path is of no use to others, and names its owner
            adapter["base_model_name_or_path"] = repo_id if "config.json" in files else public_name(base)
            contents["adapter_config.json"] = json.dumps(adapter, indent=2).encode()
            card = card.replace(base, public_name(base))
    if card and tags:
        tagged = ModelCard(card)
        tagged.data["tags"] = list(dict.fromkeys([*(tagged.data.get("tags") or []), *tags]))
        card = str(tagged)

    if card:
        contents["README.md"] = card.encode(errors="replace")
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, content) for name, content in contents.items()),
        *(CommitOperationDelete(name) for name in superseded),
    ]
    return api.create_commit(
        repo_id,
        operations,
        commit_message=commit_message or "Upload model",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )


def _superseded(files: Mapping[str, Path], held: list[str]) -> list[str]:
    """The repository's files that belong to an older model or tokenizer, and would be loaded with the new one."""
    patterns = [
        replaced_by_model() if matching(weight_files(), files) else "",
        ADAPTER_FILES if matching(ADAPTER_FILES, files) else "",
        TOKENIZER_FILES if files.keys() & VOCABULARY_FILES else "",
    ]
    return matching("|".join(patterns), set(held) - set(files))
