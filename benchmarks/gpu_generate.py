"""The GPU report's timings of `generate()`."""

from typing import Any

import torch
from gpu_common import DEVICE, Figures, Subject, now, relative_error, seconds
from transformers import ContinuousBatchingConfig, GenerationConfig

PROMPT = 32


def time_generate(subject: Subject, models: dict[str, Any], rows: int, prompt: int = PROMPT, **options: Any) -> Figures:
    """New tokens over the whole call, prompt included. The models take turns, and the best of three calls counts."""
    ids, new = subject.random_ids(rows, prompt).to(DEVICE), new_tokens(subject)
    # The check for the end of the text runs on every step, though these weights never reach that token.
    options |= {"max_new_tokens": new, "attention_mask": torch.ones_like(ids), "pad_token_id": 0, "eos_token_id": 0}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 if subject.dry else 3):
        for name, model in models.items():
            start = now()
            assert model.generate(ids, **options).shape[1] == prompt + new
            times[name].append(now() - start)
    return {
        name: {"tokens/s": round(rows * new / min(taken)), "first call s": round(taken[0], 2)}
        for name, taken in times.items()
    }


def new_tokens(subject: Subject) -> int:
    return 8 if subject.dry else 256


def beside_stock(subject: Subject) -> Figures:
    models = {"stock": subject.stock(torch.bfloat16), "ours": subject.ours(torch.bfloat16)}
    ids = subject.random_ids(1, 16).to(DEVICE)
    ours = models["ours"].generate(ids, max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        error = relative_error(ours.logits[-1][0], models["stock"](ours.sequences).logits[0, -2])
    assert error < 0.05, f"The logits differ from stock's by {error}."
    return {f"batch {rows}": time_generate(subject, models, rows) for rows in (1, 32)}


def other_requests(subject: Subject) -> Figures:
    models = {"ours": subject.ours(torch.bfloat16)}
    longest = subject.config().max_position_embeddings - new_tokens(subject)
    return {
        **{f"batch {rows}": time_generate(subject, models, rows) for rows in (8, 128)},
        "batch 1, sampling": time_generate(subject, models, 1, do_sample=True),
        f"batch 1, prompt of {longest}": time_generate(subject, models, 1, longest),
    }


def quantized(subject: Subject) -> Figures:
    models = {format: subject.ours(torch.bfloat16, format) for format in ("int8", "int4", "fp8")}
    return {f"batch {rows}": time_generate(subject, models, rows) for rows in (1, 32)}


def continuous_batching(subject: Subject) -> Figures:
    """`generate_batch`, which runs Transformers' engine, on prompts of mixed lengths."""
    model, count, new = subject.ours(torch.bfloat16), 4 if subject.dry else 32, new_tokens(subject) // 2
    prompts = [row[: 8 + 7 * index].tolist() for index, row in enumerate(subject.random_ids(count, 256))]
    settings = GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)
    engine, results = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=1024), {}
    taken = seconds(lambda: results.update(model.generate_batch(prompts, settings, engine, progress_bar=False)))
    assert [len(result.generated_tokens) for result in results.values()] == [new] * count
    return {"tokens/s": round(count * new / taken)}
