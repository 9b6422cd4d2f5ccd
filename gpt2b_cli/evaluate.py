"""`gpt2b evaluate`."""

from typing import Annotated

import typer

from gpt2b_cli.options import Device, Json, Model, Precision, print_report


def evaluate(
    model: Model,
    data: Annotated[list[str], typer.Option(metavar="FILE...", help="Files, folders, globs or Hub datasets.")],
    more_data: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    context: Annotated[int | None, typer.Option(help="Tokens in a window. Default: the model's, up to 2048.")] = None,
    stride: Annotated[int | None, typer.Option(help="Tokens between windows. Default: half the context.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A folder or a Hub name. Default: the model's own.")] = None,
    chat_template: Annotated[str | None, typer.Option(help="A Jinja file, or 'plain', to render chats with.")] = None,
    split_on: Annotated[
        str | None, typer.Option(help=r"What separates documents in a text file, such as '\n\n'.")
    ] = None,
    format: Annotated[str, typer.Option(help="text, json, csv, tsv, plain-tsv or parquet.")] = "auto",
    encoding: Annotated[str, typer.Option(help="The files' encoding.")] = "utf-8-sig",
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    messages_column: str | None = None,
    user_column: str | None = None,
    assistant_column: str | None = None,
    ignore_columns: Annotated[list[str] | None, typer.Option(help="A column not to read; repeatable.")] = None,
    max_documents: Annotated[
        int | None, typer.Option(help="Read at most this many of the files', and of each Hub dataset.")
    ] = None,
    dtype: Precision = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Report perplexity and bits per byte. Of pairs and chats, only the answers are scored."""
    from modeling_gpt2b import training
    from modeling_gpt2b.data import ReadOptions, Source
    from modeling_gpt2b.data.tokenizer import set_chat_template
    from modeling_gpt2b.pretrained import load_model, load_tokenizer

    columns = text_column, prompt_column, completion_column, messages_column
    options = ReadOptions(
        format, encoding, split_on, *columns, max_documents, user_column, assistant_column, ignore_columns
    )
    source = Source(data + (more_data or []), options)
    vocabulary = load_tokenizer(tokenizer or model)
    if chat_template:
        set_chat_template(vocabulary, chat_template)
    print_report(training.evaluate(load_model(model, dtype, device), vocabulary, source, context, stride), as_json)
