"""`convert`: open a source, edit it if asked, and write it in another layout."""

import json
import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedTokenizerBase

from modeling_gpt2b.by_products import by_products, replacement_notes, signed
from modeling_gpt2b.file_names import matching, weight_files
from modeling_gpt2b.folders import check_output_folder, output_folder, remove_abandoned, staged_folder
from modeling_gpt2b.model_card import write_card
from modeling_gpt2b.provenance import as_record, stored_checksums, stored_steps
from modeling_gpt2b.quantization import FORMATS, GPT2BQuantizationConfig
from modeling_gpt2b.saving import complete_checkpoint
from modeling_gpt2b.stored_files import read_json

from .companions import (
    check_tokenizer,
    copy_legal_files,
    fitting_tokenizer,
    generation_fields,
    legal_files,
    write_tokenizer,
)
from .compare import compare_models
from .configs import export_config, left_out_of_export
from .families import FAMILIES
from .lazy import LazyModel, model_class, stored_shapes, with_fields
from .older_readers import add_older_spellings
from .sources import Source, open_source
from .surgery import with_context, with_experts, with_key_value_heads
from .tensors import export_tensors
from .writing import write_weights

TARGETS = ("gpt2b", *FAMILIES, "gguf")


@dataclass
class Conversion:
    """What `convert` did."""

    source_layout: str
    target_layout: str
    path: Path
    parameters: int
    max_logit_difference: float | None = None  # None where the models were not compared
    notes: list[str] = field(default_factory=list)


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str = "gpt2b",
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    num_heads: int | None = None,
    tokenizer: str | None = None,
    context: int | None = None,
    rope_type: str | None = None,
    key_value_heads: int | None = None,
    experts: int | None = None,
    experts_per_token: int | None = None,
    verify: bool = True,
    overwrite: bool = False,
) -> Conversion:
    """Convert a folder, a Hub repository or a checkpoint file, one tensor at a time.

    Args:
        to: "gpt2b", a Transformers model type such as "llama", or "gguf".
        dtype: The type to store weights in. By default, the source's.
        quantize: "int8", "int4" or "fp8". In GGUF, the first two are Q8_0 and Q4_0.
        num_heads: The number of attention heads, for a checkpoint that does not store it.
        tokenizer: A folder or a Hub name, in place of the source's tokenizer.
        context, rope_type: Extend the context; see `extend_context`.
        key_value_heads: Pool key and value heads; see `pool_key_value_heads`.
        experts, experts_per_token: Turn each MLP into experts; see `upcycle_to_experts`.
        verify: Load both models at the end, and compare their logits, tokenizers and generation configs.
        overwrite: Replace the model that `destination` holds, and what was made from it. Other files stay.
    """
    to = to.lower().replace("-", "_")
    _check_options(to, quantize, context, rope_type, experts, experts_per_token)
    path = Path(destination).expanduser()
    if to != "gguf" and path.suffix.lower() == ".gguf":
        raise ValueError(f"{path} is named like a GGUF file. Add --to gguf, or name a folder.")
    is_file = to == "gguf" and path.suffix.lower() == ".gguf" and not path.is_dir()
    if is_file and not overwrite and any(file.exists() for file in (path, path.with_suffix(".Modelfile"))):
        raise FileExistsError(f"{path} or its Modelfile exists. Name a new file, or pass --overwrite (overwrite=True).")
    folder = path.parent if is_file else check_output_folder(path, overwrite)
    opened = open_source(source, num_heads)

    model = opened.model
    if context is not None:
        model = with_context(model, context, rope_type)
    if key_value_heads is not None:
        model = with_key_value_heads(model, key_value_heads)
    if experts is not None:
        model = with_experts(model, experts, 2 if experts_per_token is None else experts_per_token)
    if to != "gpt2b" and model_class(model.config).__name__ != "GPT2BForCausalLM":
        raise ValueError(f"Only language models can be exported, and this is a {model_class(model.config).__name__}.")

    stored_as = _float_type(dtype or model.config.dtype)
    text = fitting_tokenizer(tokenizer or opened.tokenizer, model.config, is_given=tokenizer is not None)
    if text is not None and context is not None:
        text.model_max_length = context
    sizes = {name: shape.numel() for name, shape in stored_shapes(model.config).items()}
    _check_memory(sizes, stored_as)
    parameters = sum(sizes.values())
    result = Conversion(
        opened.layout,
        to,
        path if is_file or to != "gguf" else path / "model.gguf",
        parameters,
        notes=list(opened.notes),
    )

    is_in_place = Path(source).expanduser().exists() and Path(source).expanduser().resolve().is_relative_to(
        folder.resolve()
    )
    if to == "gguf":
        remove_abandoned(folder)
        if not is_file and not is_in_place:
            _refuse_second_model(folder, opened)
        with staged_folder(folder) if is_file else output_folder(folder, overwrite, stale="") as staging:
            _write_gguf(opened, model, text, staging, quantize or stored_as, result, is_file)
        return result
    removed = [] if is_in_place else by_products(folder)
    with output_folder(folder, overwrite, also=removed) as staging:
        _write_transformers(opened, model, text, staging, stored_as if dtype else None, quantize, verify, result)
        copy_legal_files(legal_files(opened), staging, folder)
        if verify and opened.config is not None:
            must_agree = context is None and key_value_heads is None and quantize is None
            result.max_logit_difference = compare_models(opened, staging, stored_as, parameters, must_agree)
    result.notes += replacement_notes(folder, removed, renewed=())
    return result


def _refuse_second_model(folder: Path, source: Source) -> None:
    """A GGUF file replaces no safetensors, so those in its folder must be of the same model."""
    if not matching(weight_files(), (path.name for path in folder.glob("*"))):
        return
    held = read_json(folder / "config.json").get("provenance") if (folder / "config.json").is_file() else None
    checksums = stored_checksums(getattr(source.config, "provenance", None))
    if not held or stored_steps(held) != source.model.steps or checksums not in ({}, stored_checksums(held)):
        raise FileExistsError(
            f"{folder} holds another model, which a GGUF file would not replace. Name another folder, or a file such "
            f"as {folder / 'NAME.gguf'}."
        )


def _check_options(
    to: str,
    quantize: str | None,
    context: int | None,
    rope_type: str | None,
    experts: int | None,
    per_token: int | None,
) -> None:
    if to not in TARGETS:
        raise ValueError(f"--to is {to!r}, but it must be one of {', '.join(TARGETS)}.")
    if quantize not in (None, *FORMATS):
        raise ValueError(f"--quantize is {quantize!r}, but it must be one of {', '.join(FORMATS)}.")
    formats = {"gpt2b": tuple(FORMATS), "gguf": ("int8", "int4")}.get(to, ())
    if quantize not in (None, *formats):
        raise ValueError(
            f"--quantize {quantize} does not go with --to {to}, which takes {', '.join(formats) or 'none'}."
        )
    if rope_type and context is None:
        raise ValueError("--rope-type says how to extend the context, so it needs --context.")
    if per_token is not None and experts is None:
        raise ValueError("--experts-per-token needs --experts.")


def _check_memory(sizes: dict[str, int], dtype: torch.dtype) -> None:
    name = max(sizes, key=sizes.__getitem__)
    if (needed := sizes[name] * dtype.itemsize) > psutil.virtual_memory().total:
        raise MemoryError(f"{name} would take {needed / 2**30:,.0f} GiB, more than the machine has. Ask for less.")


def _float_type(dtype: str | torch.dtype | None) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in ("float32", "bfloat16", "float16", "float64"):
        raise ValueError(f"The dtype is {name}, but it must be float32, bfloat16 or float16.")
    return getattr(torch, name)


def _write_transformers(
    source: Source,
    model: LazyModel,
    tokenizer: PreTrainedTokenizerBase | None,
    staging: Path,
    dtype: torch.dtype | None,
    quantize: str | None,
    verify: bool,
    result: Conversion,
) -> None:
    if family := FAMILIES.get(result.target_layout):
        config, again = export_config(family, model.config)
        weights = export_tensors(model, again, family)
        if left_out := left_out_of_export(model.config, again):
            result.notes.append(f"Training-only settings that {family.name} lacks: {', '.join(left_out)}.")
    else:
        config, weights = with_fields(model.config, architectures=[model_class(model.config).__name__]), model.weights
    config.dtype = dtype or model.config.dtype
    steps = model.steps
    if quantize:
        config.quantization_config = GPT2BQuantizationConfig(quantize)
        steps = [*steps, {"event": "edited", "note": f"Quantized to {quantize}."}]
    config.save_pretrained(staging)
    (staging / "generation_config.json").write_text(json.dumps(generation_fields(source), indent=2) + "\n", "utf-8")
    if tokenizer is None:
        result.notes.append("No tokenizer was found for the source, so none was written. --tokenizer names one.")
    else:
        write_tokenizer(tokenizer, staging)
    if family:
        add_older_spellings(staging, tokenizer)
    if tokenizer is not None:
        result.notes += check_tokenizer(tokenizer, staging, must_agree=verify)
    checksums = write_weights(weights, staging, dtype, quantize)

    provenance = as_record(steps, result.parameters, checksums)
    if family:
        # The record stays out of a stock config, where later training would not update it.
        described = model.config.to_dict() | {"model_type": family.name, "architectures": config.architectures}
        described |= {"dtype": config.to_dict()["dtype"], "provenance": provenance}
        write_card(staging, result.path, described, keeps_tokenizer=False)
    else:
        complete_checkpoint(staging, result.path, provenance, keeps_tokenizer=False)


def _write_gguf(
    source: Source,
    model: LazyModel,
    tokenizer: PreTrainedTokenizerBase | None,
    staging: Path,
    precision: str | torch.dtype,
    result: Conversion,
    shares_folder: bool,
) -> None:
    if find_spec("gguf") is None:
        raise ImportError("GGUF export needs the gguf library: pip install gguf")
    from .gguf_export import write_gguf
    from .gguf_vocabulary import Vocabulary
    from .modelfile import modelfile

    if tokenizer is None:
        raise ValueError("A GGUF file holds its tokenizer, and the source has none. Name one with --tokenizer.")
    generation = generation_fields(source)
    stops = generation.get("eos_token_id")
    stops = dict.fromkeys([tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])])
    size = model.config.vocab_size
    vocabulary = Vocabulary(tokenizer, size, [index for index in stops if index is not None and index < size])
    result.notes += write_gguf(model, vocabulary, staging / result.path.name, precision)
    # Beside other files, a plain LICENSE would seem to cover those.
    prefix = f"{result.path.stem}." if shares_folder else ""
    legal = legal_files(source)
    copy_legal_files(legal, staging, result.path.parent, prefix)
    terms = [path.read_text("utf-8-sig", errors="replace") for path in legal.values()]
    text, notes = modelfile(result.path.name, vocabulary, generation, model.config.max_position_embeddings, terms)
    (staging / f"{prefix}Modelfile").write_text(signed(text), encoding="utf-8", newline="\n")
    result.notes += notes
