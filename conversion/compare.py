"""The last step of a conversion: Transformers loads both models, and their outputs must agree."""

from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from .lazy import model_class
from .sources import Source

_SAMPLE_TOKENS = 32


def compare_logits(source: Source, folder: Path, dtype: torch.dtype, parameters: int, must_agree: bool) -> float:
    """The largest difference between the logits of the source, rounded to `dtype`, and of the model in `folder`."""
    config = source.model.config
    assert source.config is not None
    length = min(_SAMPLE_TOKENS, config.max_position_embeddings)
    sample = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    # One model is in memory at a time. float32 gives the sharper test, where it fits.
    in_float32 = dtype == torch.float32 or 6 * parameters < psutil.virtual_memory().available

    def logits(config: Any, name: str | None, **options: Any) -> Tensor:
        loader: Any = model_class(config) if config.model_type == "gpt2b" else MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        widened = in_float32 and getattr(config, "quantization_config", None)  # such a model cannot be cast later
        model = loader.from_pretrained(name, config=config, dtype=torch.float32 if widened else dtype, **options)
        with torch.no_grad():
            return (model.float() if in_float32 and not widened else model)(sample, return_dict=True)[0].float()

    if source.is_loadable:
        before = logits(source.config, source.folder)
    else:
        tensors = {name: read() for name, read in source.checkpoint.weights.items()}
        before = logits(source.config, None, state_dict=tensors)
        del tensors
    after = logits(AutoConfig.from_pretrained(folder, trust_remote_code=False), str(folder))

    difference = float((before - after).abs().max())
    if must_agree and not difference <= (0.01 if in_float32 else 0.5) * float(before.std()) + 1e-5:
        raise RuntimeError(
            f"The converted model's logits differ from the source's by {difference:.3g}, so nothing was written. "
            "Please report this. --no-verify writes it regardless."
        )
    return difference
