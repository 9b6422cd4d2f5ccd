"""The last step of a conversion: Transformers loads both models, and both tokenizers, and they must agree."""

from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedTokenizerBase

from .lazy import model_class
from .sources import Source

_SAMPLE_TOKENS = 32
_SAMPLE_TEXT = "It's 2048 o'clock:  DON'T panic!\n\n\tnaïve cafe\u0301 $3.50 (日本語) 🙂 x=12345;"
_TOKENIZER_SETTINGS = ("chat_template", "special_tokens_map", "model_max_length", "padding_side", "truncation_side")
# Fields of a generation config that do not bear on the text.
_BOOKKEEPING = ("transformers_version", "use_cache", "output_attentions", "output_hidden_states")


def tokenizer_differences(first: PreTrainedTokenizerBase, second: PreTrainedTokenizerBase) -> list[str]:
    """What tells two tokenizers apart, in words."""
    added = [str(token) for token in first.added_tokens_decoder.values()]
    # Whether an added token takes the spaces around it shows only in a text.
    texts = [_SAMPLE_TEXT, f" {_SAMPLE_TEXT}", *(f"a{token}b {token} c" for token in added)]

    def behaviour(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        ids = tokenizer(texts, verbose=False)["input_ids"]
        return {
            "vocabulary": tokenizer.get_vocab(),
            "way of splitting text": ids,
            "decoded text": [tokenizer.batch_decode(ids, skip_special_tokens=skip) for skip in (False, True)],
            **{name: getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS},
        }

    before, after = behaviour(first), behaviour(second)
    return [name for name in before if before[name] != after[name]]


def compare_models(source: Source, folder: Path, dtype: torch.dtype, parameters: int, must_agree: bool) -> float:
    """The largest difference between the logits of the source, rounded to `dtype`, and of the model in `folder`.

    Their generation configs must always agree.
    """
    config = source.model.config
    assert source.config is not None
    length = min(_SAMPLE_TOKENS, config.max_position_embeddings)
    sample = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    # One model is in memory at a time. float32 gives the sharper test, where it fits.
    in_float32 = dtype == torch.float32 or 6 * parameters < psutil.virtual_memory().available

    generation: list[dict[str, Any]] = []

    def logits(config: Any, name: str | None, **options: Any) -> Tensor:
        loader: Any = model_class(config) if config.model_type == "gpt2b" else MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        widened = in_float32 and getattr(config, "quantization_config", None)  # such a model cannot be cast later
        model = loader.from_pretrained(name, config=config, dtype=torch.float32 if widened else dtype, **options)
        fields = model.generation_config.to_diff_dict() if model.can_generate() else {}
        generation.append({key: value for key, value in fields.items() if key[0] != "_" and key not in _BOOKKEEPING})
        with torch.no_grad():
            return (model.float() if in_float32 and not widened else model)(sample, return_dict=True)[0].float()

    if source.is_loadable:
        before = logits(source.config, source.folder)
    else:
        tensors = {name: read() for name, read in source.checkpoint.weights.items()}
        before = logits(source.config, None, state_dict=tensors)
        del tensors
    after = logits(AutoConfig.from_pretrained(folder, trust_remote_code=False), str(folder))

    theirs, ours = generation
    # A source that is loaded from its tensors has not read its generation_config.json.
    if source.is_loadable and (changed := sorted(key for key in theirs | ours if theirs.get(key) != ours.get(key))):
        raise RuntimeError(
            f"The converted model's generation config differs from the source's in {', '.join(changed)}, so nothing "
            "was written. Please report this. --no-verify writes it regardless."
        )
    difference = float((before - after).abs().max())
    if must_agree and not difference <= (0.01 if in_float32 else 0.5) * float(before.std()) + 1e-5:
        raise RuntimeError(
            f"The converted model's logits differ from the source's by {difference:.3g}, so nothing was written. "
            "Please report this. --no-verify writes it regardless."
        )
    return difference
