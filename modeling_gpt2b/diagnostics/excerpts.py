"""Parts of a training batch that are cheap to diagnose."""

from torch import Tensor

from ..loss import IGNORED
from .examination import TOKEN_INPUTS

Inputs = dict[str, Tensor]


def row_count(batch: Inputs) -> int:
    return max(map(len, batch.values()))


def some_rows(batch: Inputs, rows: slice) -> Inputs:
    """A tensor with a single row, such as shared positions, stands for all of them."""
    return {name: tensor if len(tensor) == 1 else tensor[rows] for name, tensor in batch.items()}


def some_tokens(batch: Inputs, count: int) -> Inputs:
    """About `count` tokens: whole rows if they are short, or else the start of the first."""
    length = (batch["input_ids"] if "input_ids" in batch else batch["inputs_embeds"]).shape[1]
    part = some_rows(batch, slice(max(count // length, 1)))
    mask = part.get("attention_mask")
    if length > count and (mask is None or mask.ndim == 2):
        start = 0 if mask is None else int((mask[0] != 0).int().argmax())
        for name in part.keys() & TOKEN_INPUTS:
            if part[name].shape[1:2] == (length,):
                part[name] = part[name][:, start : start + count]
    return with_targets(part)


def with_targets(part: Inputs) -> Inputs:
    """A part that is all prompt loses its labels, and is then scored as plain text."""
    labels = [name for name in ("labels", "shift_labels") if name in part and part[name].ndim == 2]
    unscored = [name for name in labels if (part[name][:, 1:] == IGNORED).all()]
    return {name: tensor for name, tensor in part.items() if name not in unscored}
