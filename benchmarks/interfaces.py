"""Each way of calling the model, at a small size and at ten times that, beside stock GPT-2 with the same weights.

The shape, 8 layers by 600 with heads of 60, is one that nothing was tuned to. `commands.py` times the command line.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from common import DTYPES, alternate, generate, random_text, untuned_checkpoint
from data_texts import docstrings
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig, pipeline

from modeling_gpt2b.diagnostics import diagnose, render_report

SCRATCH = tempfile.TemporaryDirectory()
TEXTS = [text[:160] for text in docstrings()[:100]]
Job = Callable[[], Any]


class Side:
    """One checkpoint. Each public method takes a size, 1 or 10, and gives the work to time."""

    def __init__(self, stock: bool, dtype: torch.dtype) -> None:
        self.folder, self.dtype = partial(untuned_checkpoint, stock=stock), dtype
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder(), pad_token="<|endoftext|>", padding_side="left")

    @cached_property
    def model(self) -> Any:
        return self._load()

    def _load(self, size: int = 1, auto: Any = AutoModelForCausalLM) -> Any:
        return auto.from_pretrained(self.folder(size), dtype=self.dtype, pad_token_id=50256)

    def _generate(self, rows: int, new: int, **options: Any) -> Job:
        ids, lengths = random_text(rows, 20), {"max_new_tokens": new, "min_new_tokens": new}
        return lambda: self.model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **options)

    def _pipeline(self, task: str, size: int, **options: Any) -> Job:
        loading = {"tokenizer": self.tokenizer, "dtype": self.dtype, "model_kwargs": {"pad_token_id": 50256}}
        return partial(pipeline(task, str(self.folder()), device="cpu", **loading), TEXTS[: 3 * size], **options)

    def _step(self, model: Any, **batch: Any) -> Job:
        return lambda: model.train()(**batch).loss.backward()

    def forward(self, size: int) -> Job:
        return partial(torch.no_grad()(self.model), random_text(1, 90 * size))

    def forward_with_gradients_on(self, size: int) -> Job:
        return partial(self.model, random_text(1, 90 * size))

    def loss_of_a_padded_batch(self, size: int) -> Job:
        batch = self.tokenizer(TEXTS[: 2 * size], padding=True, return_tensors="pt")
        return partial(
            torch.no_grad()(self.model), **batch, labels=batch.input_ids.where(batch.attention_mask > 0, -100)
        )

    def training_step(self, size: int) -> Job:
        return self._step(self._load(), input_ids=(ids := random_text(1, 70 * size)), labels=ids)

    def classifier_training_step(self, size: int) -> Job:
        model = self._load(auto=transformers.AutoModelForSequenceClassification)
        return self._step(model, input_ids=random_text(2 * size, 35), labels=torch.zeros(2 * size, dtype=torch.long))

    def greedy(self, size: int) -> Job:
        return partial(generate, self.model, random_text(1, 20 + 12 * size), 20)

    def greedy_in_a_batch(self, size: int) -> Job:
        return self._generate(5 * size, 16)

    def sampling_with_top_p(self, size: int) -> Job:
        return self._generate(3, 8 * size, do_sample=True, top_p=0.9)

    def beam_search(self, size: int) -> Job:
        return self._generate(1, 8 * size, num_beams=4)

    def static_cache(self, size: int) -> Job:
        return self._generate(1, 12 * size, cache_implementation="static")

    def stop_strings(self, size: int) -> Job:
        return self._generate(2, 8 * size, stop_strings=["\n\n\n"], tokenizer=self.tokenizer)

    def own_decoding_loop(self, size: int) -> Job:
        def run() -> None:
            cache = transformers.DynamicCache()
            for token in random_text(1, 12 * size).split(1, dim=1):
                self.model(token, past_key_values=cache)

        return torch.no_grad()(run)

    def continuous_batching(self, size: int) -> Job:
        prompts, settings = (
            self.tokenizer(TEXTS[: 3 * size]).input_ids,
            GenerationConfig(max_new_tokens=12, eos_token_id=-1),
        )
        engine = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)
        return lambda: self.model.generate_batch(prompts, settings, engine, progress_bar=False)

    def text_generation_pipeline(self, size: int) -> Job:
        return self._pipeline("text-generation", size, max_new_tokens=8, batch_size=3)

    def text_classification_pipeline(self, size: int) -> Job:
        return self._pipeline("text-classification", size)

    def token_classification_pipeline(self, size: int) -> Job:
        return self._pipeline("token-classification", size)

    def feature_extraction_pipeline(self, size: int) -> Job:
        return self._pipeline("feature-extraction", size, return_tensors=True)

    def from_pretrained(self, size: int) -> Job:
        """With one pass, since weights are only mapped. The size is the depth, here and in the next four."""
        return torch.no_grad()(lambda: self._load(size)(random_text(1, 4)))

    def from_config(self, size: int) -> Job:
        config = transformers.AutoConfig.from_pretrained(self.folder(size))
        return partial(AutoModelForCausalLM.from_config, config, dtype=self.dtype)

    def save_pretrained(self, size: int) -> Job:
        model = self._load(size)
        return lambda: model.save_pretrained(tempfile.mkdtemp(dir=SCRATCH.name))

    def save_over_a_model(self, size: int) -> Job:
        job = partial(self._load(size).save_pretrained, tempfile.mkdtemp(dir=SCRATCH.name))
        job()
        return job

    def deepcopy(self, size: int) -> Job:
        return partial(copy.deepcopy, self._load(size))

    def diagnose_and_report(self, size: int) -> Job | None:
        if self.model.config.model_type != "gpt2b":
            return None
        return lambda: render_report(diagnose(self.model, random_text(1, 50 * size)))


def main() -> None:
    cases = [name for name, member in vars(Side).items() if callable(member) and not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", choices=DTYPES)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sides = {name: Side(name == "stock", DTYPES[arguments.precision]) for name in ("ours", "stock")}
    ours, stock = (side.forward(1)().logits.float() for side in sides.values())
    assert (ours - stock).norm() < 0.03 * stock.norm(), "The models disagree."
    print("| Call | ms | At ten times the size | Beside stock | At ten times the size |\n|---|---|---|---|---|")
    for case in arguments.only:
        times = []
        for size in (1, 10):
            jobs = {name: job for name, side in sides.items() if (job := getattr(side, case)(size))}
            if size == 1:
                alternate(jobs, 1)
            times.append(alternate(jobs, arguments.rounds))
        ratios = [f"{each['stock'] / each['ours']:.1f}×" if "stock" in each else "" for each in times]
        print("|", " | ".join([case, *(f"{each['ours'] * 1e3:,.0f}" for each in times), *ratios]), "|", flush=True)


if __name__ == "__main__":
    main()
