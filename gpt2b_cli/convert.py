from typing import Annotated

from typer import Argument, Option

from gpt2b_cli.options import Json, Overwrite, Precision, Tokenizer, print_note, print_report


def convert(
    source: Annotated[str, Argument(metavar="SRC", help="A folder, a Hub name, or a .pt, .bin or .safetensors file.")],
    destination: Annotated[str, Argument(metavar="DST", help="The folder to write.")],
    to: Annotated[str, Option(metavar="ARCH", help="gpt2b, gguf, or a model_type such as gpt2 or llama.")] = "gpt2b",
    quantize: Annotated[str | None, Option(metavar="int8|int4|fp8", help="In GGUF: Q8_0 or Q4_0.")] = None,
    dtype: Precision = None,
    num_heads: Annotated[int | None, Option(help="For a checkpoint that does not store it.")] = None,
    tokenizer: Tokenizer = None,
    context: Annotated[int | None, Option(help="Extend the context to this many tokens.")] = None,
    rope_type: Annotated[str | None, Option(metavar="yarn|linear", help="How --context scales RoPE.")] = None,
    key_value_heads: Annotated[int | None, Option(help="Pool key and value heads into this many.")] = None,
    experts: Annotated[int | None, Option(help="Copy each MLP into this many experts.")] = None,
    experts_per_token: Annotated[int | None, Option(help="With --experts. Default: 2.")] = None,
    verify: Annotated[bool, Option(help="Compare both sides' logits, tokenizers and generation configs.")] = True,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert a checkpoint to or from GPT-2B, quantize it, or change its shape."""
    from dataclasses import asdict

    from modeling_gpt2b.conversion import convert as convert_checkpoint

    result = convert_checkpoint(
        source,
        destination,
        to=to,
        dtype=dtype,
        quantize=quantize,
        num_heads=num_heads,
        tokenizer=tokenizer,
        context=context,
        rope_type=rope_type,
        key_value_heads=key_value_heads,
        experts=experts,
        experts_per_token=experts_per_token,
        verify=verify,
        overwrite=overwrite,
    )
    for note in result.notes:
        print_note(note)
    report = {key: value for key, value in asdict(result).items() if as_json or (key != "notes" and value is not None)}
    print_report(report, as_json)
