import sys
from typing import Annotated

from typer import Option

from gpt2b_cli import options


def generate(
    model: options.Model,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue; - reads standard input.")],
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: 128, or as many as fit.")] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    tokenizer: options.Tokenizer = None,
    dtype: options.Precision = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Continue a prompt, printing it and then each word as it comes."""
    from transformers import set_seed

    from modeling_gpt2b.pretrained import load_model, load_tokenizer
    from modeling_gpt2b.text import ContinuationPrinter, generate_text, sampling

    prompt = sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt
    loaded, text = load_model(model, dtype, device), load_tokenizer(tokenizer or model)
    if seed is not None:
        set_seed(seed)
    streamer = None if as_json else ContinuationPrinter(text)
    settings = sampling(temperature, top_k, top_p, repetition_penalty)
    completion = generate_text(loaded, text, prompt, max_new_tokens, streamer=streamer, **settings)
    if as_json:
        options.print_report({"prompt": prompt, "completion": completion}, as_json)
