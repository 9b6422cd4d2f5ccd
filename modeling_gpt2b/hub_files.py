"""Finding a file in a folder or on the Hub. It counts as absent only if the Hub has said so, now or before."""

from pathlib import Path
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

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


def hub_failure(error: BaseException | None, subject: str) -> OSError:
    """The error for something that could not be fetched."""
    if isinstance(error, HfHubHTTPError):
        return hub_refusal(error, subject)
    remedy = "Check the connection. To run a model from what the cache holds, set HF_HUB_OFFLINE=1."
    if is_offline_mode():
        remedy = "Unset HF_HUB_OFFLINE, or name a folder that holds the model."
    return ConnectionError(f"The Hub could not be reached for {subject}, which is not in the cache. {remedy}")


def cached_listing(name: str, **location: Any) -> list[str] | None:
    """A repository's files, if a download of its snapshot has recorded them."""
    try:
        return [file.path for file in get_cached_repo_tree(name, **location)]
    except CachedRepoTreeNotFoundError:
        return None


def find_file(name: str, file: str, token: str | bool | None = None, **location: Any) -> Path | None:
    """The local path of a file, or None if there is no such file. `location` takes `revision` and `cache_dir`."""
    # Not Transformers' `cached_file`, which takes a file for absent when the Hub is merely failing.
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        return _download(name, file, token=token, **location)
    except LocalEntryNotFoundError as error:  # no usual answer, and no copy in the cache
        if isinstance(answer := error.__cause__, HfHubHTTPError) and answer.response.status_code == 404:
            return None  # a mirror's 404, which lacks the Hub's headers
        listing = cached_listing(name, **location)
        if try_to_load_from_cache(name, file, **location) is None and (listing is None or file in listing):
            raise hub_failure(error.__cause__, f"{file} of {name}") from error
    except EntryNotFoundError:
        pass
    except HfHubHTTPError as error:
        if isinstance(error, GatedRepoError) or not isinstance(error, RepositoryNotFoundError):
            raise hub_refusal(error, f"{file} of {name}") from error
    return None


def _download(name: str, file: str, **options: Any) -> Path:
    try:
        return Path(hf_hub_download(name, file, **options))
    except (EntryNotFoundError, OSError, ValueError):
        raise
    except Exception:  # a broken connection, raised by whichever HTTP library this release of the client uses
        return Path(hf_hub_download(name, file, local_files_only=True, **options))
