"""A mask, turned into what tiles need: orders of the tokens in which each query's keys lie side by side."""

from typing import NamedTuple

import torch
from torch import Tensor

from .layout import PADDING
from .masks import Mask, Run

_DOCUMENT = 2**36


class Spans(NamedTuple):
    """One of a pattern's runs for every query, as [batch or 1, tokens].

    Query `query_order[i]` sees the keys `key_order[starts[i]:stops[i]]`. Its own key is number `centres[i]` in that
    order, where neighbours are `step` positions apart. A padding token sees nothing.
    """

    query_order: Tensor
    key_order: Tensor
    starts: Tensor
    stops: Tensor
    centres: Tensor
    step: int


def spans_of(mask: Mask) -> list[Spans]:
    """Worked out once for the layers that share `mask`."""
    if mask.spans is None:
        mask.spans = [_find_spans(mask, run) for run in mask.pattern.runs(mask.queries.positions)]
    return mask.spans


def _find_spans(mask: Mask, run: Run) -> Spans:
    """Rank the tokens by document, by remainder of the step and by position. A run is then a range of ranks."""
    (queries, query_documents), (keys, key_documents), step = mask.queries, mask.keys, run.step
    if query_documents is None or key_documents is None:
        query_documents, key_documents = torch.zeros_like(queries), torch.zeros_like(keys)
    room = _DOCUMENT // step
    ranks, key_order = (key_documents * _DOCUMENT + keys % step * room + keys // step).sort(stable=True)
    rows, remainders = max(len(ranks), len(queries), len(query_documents)), queries % step
    ranks, key_order = ranks.expand(rows, -1).contiguous(), key_order.expand(rows, -1).contiguous()
    base = (query_documents * _DOCUMENT + remainders * room).expand(rows, -1).contiguous()
    own, query_order = (base + queries // step).sort(stable=True)

    first = 0 if run.first is None else ((run.first - remainders + step - 1) // step).clamp(min=0)
    last = ((run.last - remainders) // step).clamp(-1, room - 1)
    starts, stops = torch.searchsorted(ranks, base + first), torch.searchsorted(ranks, base + last, right=True)
    stops = torch.where(query_documents == PADDING, starts, stops)
    ends = starts.gather(1, query_order), stops.gather(1, query_order)
    return Spans(query_order, key_order, *ends, torch.searchsorted(ranks, own), step)


def bias_by_distance(mask: Mask, spans: Spans) -> Tensor | None:
    """[heads, 2 * reach]: entry `reach + n` is the bias of the key that lies n places after a query's own."""
    if mask.bias is None:
        return None
    reach, device = spans.key_order.shape[1] + 32, spans.key_order.device  # a kernel reads whole vectors
    heads, distances = torch.arange(len(mask.bias.values), device=device), torch.arange(-reach, reach, device=device)
    return mask.bias(heads[:, None], distances.new_zeros(()), distances * spans.step).float().contiguous()
