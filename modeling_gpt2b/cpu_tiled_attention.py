"""The CPU kernels of `tiled_attention.py`. A thread takes one head at a time, and holds its scores a tile at a time.

Queries, keys and values arrive as (start, stride of a row of the batch, of a head, of a token). They are
copied into float32 in the order of the `Spans`, so that every query's keys lie side by side.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .cpu_dropout import dropout_factors, dropout_rule, stream_key
from .cpu_linear import NOTHING
from .cpu_matmul import PANEL, multiply, pack, whole_panels
from .cpu_runtime import helper, kernel, thread_count
from .cpu_vectors import LANES, exp, largest, load, maximum, scratch, splat, store, total, where_positive
from .huge_pages import allocate
from .kernel_inputs import AttentionPass

QUERIES, KEYS = 64, 128
_SCORES = QUERIES * KEYS
_TOTALS = QUERIES * LANES
_LOWEST = -1e30


def forward_pass(job: AttentionPass, output: Tensor, log_sums: Tensor) -> None:
    _launch(_forward, job, 2, (_heads(output), log_sums))


def backward_pass(
    job: AttentionPass, output: Tensor, log_sums: Tensor, grad: Tensor, grads: list[Tensor], grad_bias: Tensor | None
) -> None:
    grad_bias = NOTHING[torch.float32] if grad_bias is None else grad_bias
    _launch(_backward, job, 5, (_heads(output), log_sums, _heads(grad), *map(_heads, grads), grad_bias))


def _heads(states: Tensor) -> tuple[Any, ...]:
    states = states if states.stride(3) == 1 else states.contiguous()
    return states, *states.stride()[:3]


def _launch(function: kernel, job: AttentionPass, copies: int, results: tuple[Any, ...]) -> None:
    """Each thread gets room for `copies` of a head's keys, and for three tiles of queries."""
    (batch, heads, queries, head_dim), (_, key_heads, keys, _) = job.query.shape, job.key.shape
    bias = NOTHING[torch.float32] if job.bias is None else job.bias.contiguous()
    inputs = _heads(job.query), _heads(job.key), _heads(job.value), bias
    sizes = batch, heads, heads // key_heads, queries, keys, head_dim, bias.shape[-1] // 2
    settings = float(job.scale), job.seed, dropout_rule(job.dropout), job.resumes
    room, width = (-(-size // PANEL) * PANEL for size in (keys, head_dim))
    threads = min(thread_count(), batch * heads * (1 if function is _backward else -(-queries // QUERIES)))
    workspace = allocate((threads, (copies * room + 3 * QUERIES) * width), torch.float32)
    spans = *job.spans[:5], len(job.spans.starts)
    function(inputs, results, spans, sizes, settings, (workspace, workspace.shape[1]), threads=threads)


@helper
def _head(heads: Any, row: int, head: int) -> tuple[Any, int]:
    return heads[0] + row * heads[1] + head * heads[2], heads[3]


@helper
def _gather(target: Any, head: Any, order: Any, count: int, room: int, head_dim: int, factor: float) -> None:
    """Copy `count` tokens of a head in `order`, and fill `room` rows of whole panels up with zeros."""
    width = whole_panels(head_dim)
    for i in range(room):
        source = head[0] + (order[i] if i < count else 0) * head[1]
        for j in range(0, width, LANES):
            store(target + i * width + j, load(source + j, head_dim - j if i < count else 0) * factor, LANES)


@helper
def _scatter(head: Any, source: Any, order: Any, count: int, head_dim: int, factor: float, adds: int) -> None:
    for i in range(count):
        target = head[0] + order[i] * head[1]
        for j in range(0, head_dim, LANES):
            value = load(source + i * whole_panels(head_dim) + j, LANES) * factor
            store(target + j, value + load(target + j, head_dim - j) if adds else value, head_dim - j)


@helper
def _keys_of_tile(starts: Any, stops: Any, count: int, keys: int) -> tuple[int, int]:
    """The whole panels of keys that hold every span of these queries."""
    first, last = keys, 0
    for i in range(count):
        if starts[i] < stops[i]:
            first, last = min(first, starts[i]), max(last, stops[i])
    return first // PANEL * PANEL, whole_panels(last)


@helper
def _finish_scores(scores: Any, columns: int, start: int, stop: int, bias: Any, offset: int) -> None:
    """Add the bias to one query's scores, and hide those outside its span."""
    for j in range(0, columns if bias else 0, LANES):
        store(scores + j, load(scores + j, LANES) + load(bias + offset + j, LANES), LANES)
    for j in range(0, min(start, columns), LANES):
        store(scores + j, splat(-math.inf), min(start, columns) - j)
    for j in range(max(stop, 0), columns, LANES):
        store(scores + j, splat(-math.inf), columns - j)


@helper
def _weights(exponents: Any) -> Any:
    """Weights below 1e-26 become zero, since their products are denormal, which Intel's CPUs compute very slowly."""
    return where_positive(exponents + 60, exp(maximum(exponents, -60)))


@kernel
def _forward(
    thread: int, threads: int, inputs: Any, results: Any, spans: Any, sizes: Any, settings: Any, workspace: Any
) -> None:
    """Softmax with a running maximum. Where `resumes`, it goes on from the output and the log-sums of other spans."""
    query, key, value, bias = inputs
    output, log_sums = results
    query_order, key_order, starts, stops, centres, span_rows = spans
    batch, heads, groups, queries, keys, head_dim, reach = sizes
    scale, seed, rule, resumes = settings
    width, room = whole_panels(head_dim), whole_panels(keys)
    values = workspace[0] + thread * workspace[1]
    key_panels = values + room * width
    tile = key_panels + room * width
    mixed = tile + QUERIES * width
    scores, tops, sums = scratch(_SCORES), scratch(QUERIES), scratch(_TOTALS)
    # Threads beyond the number of heads share the heads' tiles.
    parts = max(1, threads // (batch * heads))
    for job in range(thread, batch * heads * parts, threads):
        index = job // parts
        row, head = index // heads, index % heads
        order = key_order + row % span_rows * keys
        _gather(values, _head(key, row, head // groups), order, keys, keys, head_dim, 1.0)
        pack(key_panels, values, width, 1, keys, head_dim)
        _gather(values, _head(value, row, head // groups), order, keys, room, head_dim, 1.0)
        for first in range(job % parts * QUERIES, queries, parts * QUERIES):
            count, at = min(QUERIES, queries - first), row % span_rows * queries + first
            order, logs = query_order + at, log_sums + index * queries
            _gather(tile, _head(query, row, head), order, count, QUERIES, head_dim, scale)
            _gather(mixed, _head(output, row, head), order, count if resumes else 0, QUERIES, head_dim, 1.0)
            for i in range(count):
                tops[i] = logs[order[i]] if resumes else _LOWEST
                store(sums + i * LANES, splat(1 / LANES if tops[i] > _LOWEST / 2 else 0), LANES)
            begin, end = _keys_of_tile(starts + at, stops + at, count, keys)
            for k in range(begin, end, KEYS):
                columns = min(KEYS, end - k)
                panels = (key_panels + k * head_dim, head_dim * PANEL, PANEL)
                multiply((scores, KEYS), (tile, width, 1), panels, (count, columns, head_dim), False)
                for i in range(count):
                    line, offset = scores + i * KEYS, (2 * head + 1) * reach + k - centres[at + i]
                    _finish_scores(line, columns, starts[at + i] - k, stops[at + i] - k, bias, offset)
                    top = splat(tops[i])
                    for j in range(0, columns, LANES):
                        top = maximum(top, load(line + j, LANES))
                    previous, tops[i] = tops[i], largest(top)
                    if tops[i] > previous:
                        fade = _weights(splat(previous - tops[i]))
                        store(sums + i * LANES, load(sums + i * LANES, LANES) * fade, LANES)
                        for j in range(i * width, (i + 1) * width, LANES):
                            store(mixed + j, load(mixed + j, LANES) * fade, LANES)
                for i in range(count):
                    line, stream = scores + i * KEYS, stream_key(seed, index * queries + first + i)
                    top, summed = splat(tops[i]), load(sums + i * LANES, LANES)
                    for j in range(0, columns, LANES):
                        weights = _weights(load(line + j, LANES) - top)
                        summed += weights
                        store(line + j, weights * dropout_factors(stream, k + j, rule) if rule[0] else weights, LANES)
                    store(sums + i * LANES, summed, LANES)
                seen = (values + k * width, PANEL, width)
                multiply((mixed, width), (scores, KEYS, 1), seen, (count, width, columns), True)
            for i in range(count):
                divisor = total(load(sums + i * LANES, LANES))
                divisor = 1 if divisor == 0 else divisor
                logs[order[i]] = tops[i] + math.log(divisor)
                _scatter(_head(output, row, head), mixed + i * width, order + i, 1, head_dim, 1 / divisor, 0)


@kernel
def _backward(
    thread: int, threads: int, inputs: Any, results: Any, spans: Any, sizes: Any, settings: Any, workspace: Any
) -> None:
    """Forms each tile's weights again. The gradients of keys, values and the bias come out per head of the queries."""
    query, key, value, bias = inputs
    output, log_sums, grad_output, grad_query, grad_key, grad_value, grad_bias = results
    query_order, key_order, starts, stops, centres, span_rows = spans
    batch, heads, groups, queries, keys, head_dim, reach = sizes
    scale, seed, rule, resumes = settings
    width, room = whole_panels(head_dim), whole_panels(keys)
    key_rows = workspace[0] + thread * workspace[1]
    key_panels, value_panels = key_rows + room * width, key_rows + 2 * room * width
    key_sums, value_sums = key_rows + 3 * room * width, key_rows + 4 * room * width
    tile = key_rows + 5 * room * width
    grad_tile, query_sums = tile + QUERIES * width, tile + 2 * QUERIES * width
    scores, grad_scores, means = scratch(_SCORES), scratch(_SCORES), scratch(QUERIES)
    for index in range(thread, batch * heads, threads):
        row, head = index // heads, index % heads
        keys_in_order = key_order + row % span_rows * keys
        for source, panels in ((value, value_panels), (key, key_panels)):
            _gather(key_rows, _head(source, row, head // groups), keys_in_order, keys, room, head_dim, 1.0)
            pack(panels, key_rows, width, 1, keys, head_dim)
        for j in range(0, 2 * room * width, LANES):
            store(key_sums + j, splat(0), LANES)
        for first in range(0, queries, QUERIES):
            count, at = min(QUERIES, queries - first), row % span_rows * queries + first
            order = query_order + at
            _gather(tile, _head(query, row, head), order, count, QUERIES, head_dim, scale)
            _gather(grad_tile, _head(grad_output, row, head), order, count, QUERIES, head_dim, 1.0)
            _gather(query_sums, _head(output, row, head), order, count, QUERIES, head_dim, 1.0)
            for i in range(count):
                summed = splat(0)
                for j in range(i * width, (i + 1) * width, LANES):
                    summed += load(query_sums + j, LANES) * load(grad_tile + j, LANES)
                    store(query_sums + j, splat(0), LANES)
                means[i] = total(summed)
            begin, end = _keys_of_tile(starts + at, stops + at, count, keys)
            for k in range(begin, end, KEYS):
                columns = min(KEYS, end - k)
                for out, left, panels in ((scores, tile, key_panels), (grad_scores, grad_tile, value_panels)):
                    right = (panels + k * head_dim, head_dim * PANEL, PANEL)
                    multiply((out, KEYS), (left, width, 1), right, (count, columns, head_dim), False)
                for i in range(count):
                    line, grad_line = scores + i * KEYS, grad_scores + i * KEYS
                    offset = (2 * head + 1) * reach + k - centres[at + i]
                    _finish_scores(line, columns, starts[at + i] - k, stops[at + i] - k, bias, offset)
                    stream = stream_key(seed, index * queries + first + i)
                    log_sum, mean = splat(log_sums[index * queries + order[i]]), splat(means[i])
                    for j in range(0, columns, LANES):
                        weights = _weights(load(line + j, LANES) - log_sum)
                        kept = weights * dropout_factors(stream, k + j, rule) if rule[0] else weights
                        store(line + j, kept, LANES)
                        store(grad_line + j, kept * load(grad_line + j, LANES) - weights * mean, LANES)
                    for j in range(0, columns if grad_bias else 0, LANES):
                        target = grad_bias + row * heads * 2 * reach + offset + j
                        store(target, load(target, LANES) + load(grad_line + j, LANES), LANES)
                for out, left, rows in ((value_sums, scores, grad_tile), (key_sums, grad_scores, tile)):
                    multiply(
                        (out + k * width, width), (left, 1, KEYS), (rows, PANEL, width), (columns, width, count), True
                    )
                seen = (key_rows + k * width, PANEL, width)
                multiply((query_sums, width), (grad_scores, KEYS, 1), seen, (count, width, columns), True)
            _scatter(_head(grad_query, row, head), query_sums, order, count, head_dim, scale, resumes)
        for target_heads, summed_rows in ((grad_key, key_sums), (grad_value, value_sums)):
            _scatter(_head(target_heads, row, head), summed_rows, keys_in_order, keys, head_dim, 1.0, resumes)
