from typing import Annotated

from typer import Argument, Option

from gpt2b_cli.options import Json, print_report


def push(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A saved model, adapter or GGUF export.")],
    repo: Annotated[str, Argument(metavar="REPO", help="owner/name on the Hub. It is created if need be.")],
    private: Annotated[bool, Option("--private", help="Upload only to a private repository.")] = False,
    message: Annotated[str | None, Option(help="The commit message.")] = None,
    as_json: Json = False,
) -> None:
    """Check a model and upload it to the Hub. Log in first with `hf auth login`, or set HF_TOKEN."""
    from dataclasses import asdict

    from modeling_gpt2b.hub_card import push as push_folder

    result = push_folder(folder, repo, private=private or None, commit_message=message)
    print_report(asdict(result) if as_json else {"url": result.url, "files": len(result.files)}, as_json)
