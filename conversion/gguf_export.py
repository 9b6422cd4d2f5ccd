"""Export to GGUF, for llama.cpp and Ollama, by way of the family that has the model's architecture."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Format
from torch import Tensor
from tqdm.auto import tqdm
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from modeling_gpt2b import GPT2BConfig

from .configs import export_config
from .families import FAMILIES
from .gguf_vocabulary import Vocabulary
from .lazy import EMBEDDING, HEAD, LazyModel, LazyTensor, Weights, finite, stored_shapes, then, with_fields
from .tensors import export_tensors

# Our family -> llama.cpp's architecture.
_ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt_neox": gguf.MODEL_ARCH.GPTNEOX,
    "mpt": gguf.MODEL_ARCH.MPT,
}
_FORMATS: dict[str | torch.dtype, Format] = {
    "int8": Format.Q8_0,
    "int4": Format.Q4_0,
    torch.bfloat16: Format.BF16,
    torch.float16: Format.F16,
}
_FLOAT_TYPES = {Format.F32: torch.float32, Format.F16: torch.float16, Format.BF16: torch.bfloat16}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_ROWS_AT_ONCE = 128


def write_gguf(model: LazyModel, vocabulary: Vocabulary, path: Path, precision: str | torch.dtype) -> list[str]:
    """Write the file, with matrices in `precision`: a dtype, "int8" or "int4". Returns notes for the user."""
    family = _family(model.config)
    config = _expressible(model.config, family)
    weights = _gguf_tensors(model, config, family)
    # The header lists every tensor's shape, so the same steps first run on tensors without data.
    empty: Weights = {name: partial(torch.empty, shape, device="meta") for name, shape in stored_shapes(config).items()}
    shapes = {name: read().shape for name, read in _gguf_tensors(LazyModel(config, empty), config, family).items()}
    main = _FORMATS.get(precision, Format.F32)
    formats = {name: _format(name, shape, main, "output.weight" not in shapes) for name, shape in shapes.items()}

    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[family]])
    try:
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main == Format.F32 else f"MOSTLY_{main.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for step in model.steps:
            if license := step.get("license", {}).get("license"):
                writer.add_license(str(license))
        _write_shape(writer, config)
        vocabulary.write(writer)
        for name, shape in shapes.items():
            in_bytes = gguf.quant_shape_to_byte_shape(shape, formats[name])
            writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), formats[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, read in tqdm(weights.items(), "Converting", unit=" tensors", leave=False, disable=None):
            writer.write_tensor_data(_encoded(read(), formats[name], name))
    finally:
        writer.close()
    return ["llama.cpp has only GELU's tanh form, which is within 0.0005 of this model's."] * (
        config.hidden_act == "gelu"
    )


def _family(config: GPT2BConfig) -> str:
    if config.position_embedding_type != "rope":
        return "mpt" if config.position_embedding_type == "alibi" else "gpt2"
    if config.norm_type == "layernorm":
        return "gpt_neox"
    if config.qk_norm or config.num_experts:
        return "qwen3" if config.qk_norm else "mixtral"
    is_qwen2 = config.attention_bias and not config.attention_output_bias and not config.mlp_bias
    return "qwen2" if is_qwen2 and config.head_dim * config.num_attention_heads == config.hidden_size else "llama"


def _expressible(config: GPT2BConfig, family: str) -> GPT2BConfig:
    """The config as llama.cpp will have it: the same, but for biases that become zeros."""
    rope = config.rope_parameters if config.position_embedding_type == "rope" else {}
    scalings = ("default", "linear", "yarn", *(("llama3",) if family in ("llama", "mixtral") else ()))
    tuned_yarn = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
    holds = {
        "hidden_act": config.hidden_act in (("silu", "swish") if config.gated_mlp else ("gelu", *_TANH_GELUS)),
        "layer_types": set(config.layer_types) == {"full_attention"},
        "rope_parameters": rope.get("rope_type", "default") in scalings and not rope.keys() & tuned_yarn,
        "attention_bias": not (family == "qwen3" and (config.attention_bias or config.attention_output_bias)),
    }
    if lost := [f"{name}={getattr(config, name)!r}" for name, held in holds.items() if not held]:
        raise ValueError(f"llama.cpp cannot express {', '.join(lost)}, so the model cannot be exported to GGUF.")
    try:
        again = export_config(FAMILIES[family], config)[1]
    except ValueError as error:
        raise ValueError(f"GGUF's nearest architecture does not fit: {str(error).split('. Choose')[0]}.") from error
    return with_fields(again, attention_bias=True, attention_output_bias=True) if family == "gpt_neox" else again


def _gguf_tensors(model: LazyModel, config: GPT2BConfig, family: str) -> Weights:
    # llama.cpp wants matrices as [out, in], and q, k and v whole.
    modules = tuple(replace(module, transposed=False, by_head=False) for module in FAMILIES[family].modules)
    if family == "gpt_neox" and config.tie_word_embeddings:  # it cannot tie the head
        model = replace(model, weights={**model.weights, HEAD: model.weights[EMBEDDING]})
        config = with_fields(config, tie_word_embeddings=False)
    architecture = _ARCHITECTURES[family]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    grouped: dict[str, list[LazyTensor]] = {}
    for name, read in export_tensors(model, config, replace(FAMILIES[family], modules=modules)).items():
        if architecture == gguf.MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", name):
            read = then(read, _pairs_side_by_side, config.head_dim)
        theirs = names.get_name(re.sub(r"\.experts\.\d+", ".experts", name), try_suffixes=(".weight", ".bias"))
        assert theirs is not None, name
        grouped.setdefault(theirs, []).append(read)
    weights = {name: partial(_stacked, reads) if "_exps." in name else reads[0] for name, reads in grouped.items()}
    if config.position_embedding_type == "rope" and config.rope_parameters["rope_type"] == "llama3":
        weights["rope_freqs.weight"] = partial(_frequency_divisors, config)
    return weights


def _stacked(reads: list[LazyTensor]) -> Tensor:
    return torch.stack([read() for read in reads])


def _pairs_side_by_side(rows: Tensor, head_dim: int) -> Tensor:
    """llama.cpp's Llama rotates neighbouring dimensions, and ours the two halves of a head."""
    return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _frequency_divisors(config: GPT2BConfig) -> Tensor:
    plain = config.rope_parameters["rope_theta"] ** (-torch.arange(0, config.head_dim, 2) / config.head_dim)
    return plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]


def _format(name: str, shape: torch.Size, main: Format, is_tied: bool) -> Format:
    if len(shape) == 1 or name.startswith("position_embd") or "ffn_gate_inp" in name:
        return Format.F32  # as llama.cpp's own tools keep them
    if shape[-1] % gguf.GGML_QUANT_SIZES[main][0]:
        return Format.F16
    is_head = name == ("token_embd.weight" if is_tied else "output.weight")
    return Format.Q8_0 if is_head and main == Format.Q4_0 else main  # four bits in the head cost too much accuracy


def _encoded(tensor: Tensor, format: Format, name: str) -> np.ndarray:
    if format in _FLOAT_TYPES:
        return finite(tensor.to(_FLOAT_TYPES[format]).contiguous(), name).view(torch.uint8).numpy()
    chunks = finite(tensor, name).flatten(0, -2).split(_ROWS_AT_ONCE)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return np.concatenate(
            list(pool.map(lambda rows: gguf.quantize(rows.float().contiguous().numpy(), format), chunks))
        )


def _write_shape(writer: gguf.GGUFWriter, config: GPT2BConfig) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_parallel_residual(config.parallel_residual)
    (writer.add_layer_norm_rms_eps if config.norm_type == "rmsnorm" else writer.add_layer_norm_eps)(
        config.layer_norm_eps
    )
    if config.num_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.position_embedding_type == "alibi":
        writer.add_max_alibi_bias(8.0)
    if config.position_embedding_type == "rope":
        rope = config.rope_parameters
        writer.add_rope_dimension_count(config.rotary_dim)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
