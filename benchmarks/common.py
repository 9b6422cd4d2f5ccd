"""What the CPU benchmarks share: checkpoints with the same weights, alternating timing, and the hardware's limits."""

import functools
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.conversion import convert

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
FOLDER = Path.home() / ".cache" / "gpt2b-benchmarks"


def checkpoint(folder: Path, model: str, precision: str, stock: bool = False) -> Path:
    """A preset with random weights, or a converted Hub model, written once. `stock` gives its Transformers twin."""
    path = folder / f"{model.replace('/', '--')}-{precision}{'-stock' if stock else ''}"
    if (path / "config.json").exists():
        return path
    is_preset = "/" not in model
    if is_preset and precision == "bf16" and not stock:
        return _write_random(path, model, torch.bfloat16)
    source = checkpoint(folder, model, "bf16") if is_preset else model
    target = "gpt2b" if not stock else "gpt2" if is_preset else AutoConfig.from_pretrained(model).model_type
    quantize = None if precision in DTYPES else precision
    convert(source, path, to=target, dtype=DTYPES.get(precision), quantize=quantize, verify=False)
    return path


def untuned_checkpoint(depth: int = 1, stock: bool = False) -> Path:
    """A shape that no kernel was tuned to, with `depth` times its 8 layers."""
    path = FOLDER / f"untuned-{depth}{'-stock' if stock else ''}"
    if stock and not path.exists():
        convert(untuned_checkpoint(depth), path, to="gpt2", verify=False)
    elif not path.exists():
        _write_random(path, "124m", torch.float32, num_hidden_layers=8 * depth, hidden_size=600, num_attention_heads=10)
    return path


def _write_random(path: Path, preset: str, dtype: torch.dtype, **overrides: Any) -> Path:
    torch.manual_seed(0)
    config = GPT2BConfig.from_preset(preset, activation_dropout=0.0, **overrides)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(path)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(path)
    return path


def alternate(jobs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each job's median seconds, taking turns so that all meet the same disturbances."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            began = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(taken) for name, taken in times.items()}


class Forced:
    """A logits processor that makes every side write the same text. Random tokens leave speculation nothing to find."""

    def __init__(self, text: Tensor) -> None:
        self.text = text
        self.first_call: float | None = None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.first_call = self.first_call or time.perf_counter()
        return scores.scatter_(1, self.text[:, ids.shape[1], None], 1e4)


def generate(model: Any, text: Tensor, prompt: int, **options: Any) -> float:
    """Have `model.generate` write the rest of `text`. Returns the seconds after the prompt's pass."""
    forced, ids = Forced(text), text[:, :prompt]
    options = {"do_sample": False, "max_new_tokens": text.shape[1] - prompt, "pad_token_id": 0} | options
    output = model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[forced], **options)
    assert forced.first_call is not None and torch.equal(output, text)
    return time.perf_counter() - forced.first_call


def random_text(rows: int, length: int) -> Tensor:
    return torch.randint(100, 40000, (rows, length), generator=torch.Generator().manual_seed(0))


@functools.cache
def _memory() -> Tensor:
    return torch.ones(2**28)


def read_memory(size: int) -> None:
    """Read `size` bytes that no cache holds: the least that a pass over so many bytes of weights takes."""
    memory = _memory()
    for start in range(0, size // 4, len(memory)):
        memory[: size // 4 - start].sum()


@functools.cache
def product_rate(dtype: torch.dtype) -> float:
    """The operations per second of the best of PyTorch's large matrix products."""
    x, weight = torch.randn(1024, 2560).to(dtype), torch.randn(5120, 2560).to(dtype)
    products = {"default": lambda: F.linear(x, weight)}
    if torch.backends.mkldnn.is_available() and dtype == torch.float32:
        products["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return 2 * len(x) * weight.numel() / min(alternate(products, 5).values())


def weight_bytes(model: nn.Module) -> int:
    """The bytes of weights that each token needs: all but the tables that are only looked up."""
    return sum(p.nbytes for name, p in model.named_parameters(remove_duplicate=False) if ".embed_" not in name)


def operations(config: GPT2BConfig, tokens: int) -> int:
    """In the pass over a prompt: the blocks' products, causal attention, and the head for the last token."""
    width, queries = config.hidden_size, config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    block = width * (2 * queries + 2 * keys + (2 + config.gated_mlp) * config.intermediate_size)
    return 2 * (config.num_hidden_layers * tokens * (block + tokens * queries) + width * config.vocab_size)


def peak_memory() -> int:
    """The most bytes that this process has had resident, mapped weights included. Linux only."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
