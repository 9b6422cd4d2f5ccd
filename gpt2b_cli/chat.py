import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from typer import Exit, Option

from gpt2b_cli import options


def chat(
    model: options.Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The longest reply. Default: 512.")] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    tokenizer: options.Tokenizer = None,
    dtype: options.Precision = None,
    device: options.Device = None,
) -> None:
    """Talk with a model. /reset starts again, /exit or Ctrl-D leaves, and Ctrl-C stops a reply."""
    from transformers import set_seed

    from modeling_gpt2b.pretrained import load_model, load_tokenizer
    from modeling_gpt2b.text import Conversation, ReplyPrinter, sampling

    loaded, text = load_model(model, dtype, device), load_tokenizer(tokenizer or model)
    if not text.chat_template:
        options.print_note("This model has no chat template, so it continues a plain User/Assistant transcript.")
    if seed is not None:
        set_seed(seed)
    settings = sampling(temperature, top_k, top_p, repetition_penalty)
    conversation, has_refused = Conversation(loaded, text, system), False
    for message in _messages():
        if message == "/reset":
            conversation = Conversation(loaded, text, system)
            continue
        forgotten = conversation.forgotten
        try:
            conversation.reply(message, max_new_tokens, streamer=ReplyPrinter(text), **settings)
        except (KeyboardInterrupt, ValueError) as error:
            if isinstance(error, KeyboardInterrupt) and not sys.stdin.isatty():
                raise
            has_refused = True
            print()
            options.print_note(str(error) or "Stopped. That turn is not part of the conversation.")
        if conversation.forgotten > forgotten:
            options.print_note("The context is full, so the model no longer sees the oldest turns.")
    if has_refused and not sys.stdin.isatty():  # a script cannot see the note
        raise Exit(1)


def _messages() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip()) not in ("/exit", "/quit"):
            if line:
                yield line
