"""Flash attention in Triton, forward and backward, under a tree's mask, with soft caps and sinks.

A program handles one head and one block of rows. `lists` names the blocks that it meets: first those that
need no mask, and then the rest. Scores are kept in base 2, since a GPU's own exponential is.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NEVER_SPECIALISED = ["query_count", "key_count", "list_width"]
"""Triton would otherwise compile again whenever one of these became divisible by 16."""


@triton.jit
def load_rows(
    table: tl.tensor,
    rows: tl.tensor,
    is_real: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One head of some rows of a [rows, HEADS, SIZE] table, padded with zeros to WIDTH."""
    columns = tl.arange(0, WIDTH)[None, :]
    offsets = (rows.to(tl.int64)[:, None] * HEADS + head) * SIZE + columns
    return tl.load(table + offsets, mask=is_real[:, None] & (columns < SIZE), other=0.0)


@triton.jit
def store_rows(
    table: tl.tensor,
    rows: tl.tensor,
    is_real: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    columns = tl.arange(0, block.shape[1])[None, :]
    offsets = (rows.to(tl.int64)[:, None] * HEADS + head) * SIZE + columns
    tl.store(table + offsets, block.to(table.dtype.element_ty), mask=is_real[:, None] & (columns < SIZE))


@triton.jit
def scores_of(products: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is None:
        scores = products * (SCALE * LOG2_E)
    else:
        scores = (2 * tl.sigmoid(products * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
    return scores


@triton.jit
def _through_softcap(gradients: tl.tensor, scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        tanh = scores * (1 / (SOFTCAP * LOG2_E))
        gradients = gradients * (1 - tanh * tanh)
    return gradients


@triton.jit
def _is_visible(
    query_rows: tl.tensor,
    key_rows: tl.tensor,
    queries_2Q: tl.tensor,
    keys_3K: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
) -> tl.tensor:
    """`Tree` states the rule. One of the two sets of rows is a column, so that the result is a matrix."""
    first = tl.load(keys_3K + key_rows)
    end = tl.load(keys_3K + key_stride + key_rows)
    key_positions = tl.load(keys_3K + 2 * key_stride + key_rows)
    first_visible = tl.load(queries_2Q + query_rows)
    positions = tl.load(queries_2Q + query_stride + query_rows)
    is_on_path = (first <= query_rows) & (query_rows < end)
    return is_on_path & (first_visible <= key_positions) & (key_positions <= positions)


@triton.jit(do_not_specialize=NEVER_SPECIALISED)
def forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    logsumexps: tl.tensor,
    queries_2Q: tl.tensor,
    keys_3K: tl.tensor,
    lists: tl.tensor,
    query_count: tl.int32,
    key_count: tl.int32,
    query_stride: tl.int32,
    key_stride: tl.int32,
    list_width: tl.int32,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    key_head = head // (HEADS // KEY_HEADS)
    block = tl.num_programs(1) - 1 - tl.program_id(1)  # later queries see more keys, so they start first
    rows = block * OWN + tl.arange(0, OWN)
    is_real = rows < query_count
    query = load_rows(queries, rows, is_real, head, HEADS, KEY_SIZE, KEY_WIDTH)
    row_max = tl.full((OWN,), -1e30, tl.float32)
    row_sum = tl.zeros((OWN,), tl.float32)
    if sinks is not None:
        row_max = row_sum + tl.load(sinks + head).to(tl.float32) * LOG2_E
        row_sum = row_sum + 1
    total = tl.zeros((OWN, VALUE_WIDTH), tl.float32)
    lists += block * list_width
    for MASKED in tl.static_range(2):
        for index in range(tl.load(lists) * MASKED, tl.load(lists + MASKED)):
            key_rows = tl.load(lists + 2 + index) * OTHER + tl.arange(0, OTHER)
            is_key = key_rows < key_count
            key = load_rows(keys, key_rows, is_key, key_head, KEY_HEADS, KEY_SIZE, KEY_WIDTH)
            value = load_rows(values, key_rows, is_key, key_head, KEY_HEADS, VALUE_SIZE, VALUE_WIDTH)
            scores = scores_of(tl.dot(query, tl.trans(key)), SCALE, SOFTCAP)
            if MASKED:
                seen = _is_visible(
                    rows[:, None], key_rows[None, :], queries_2Q, keys_3K, query_stride, key_stride
                )
                scores = tl.where(seen, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
            row_max = new_max
    row_sum = tl.where(is_real, row_sum, 1.0)
    store_rows(outputs, rows, is_real, head, total / row_sum[:, None], HEADS, VALUE_SIZE)
    tl.store(logsumexps + rows * HEADS + head, (row_max + tl.log2(row_sum)) / LOG2_E, mask=is_real)


@triton.jit(do_not_specialize=NEVER_SPECIALISED)
def query_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output_grads: tl.tensor,
    logsumexps: tl.tensor,
    dots: tl.tensor,
    outputs: tl.tensor,
    query_grads: tl.tensor,
    queries_2Q: tl.tensor,
    keys_3K: tl.tensor,
    lists: tl.tensor,
    query_count: tl.int32,
    key_count: tl.int32,
    query_stride: tl.int32,
    key_stride: tl.int32,
    list_width: tl.int32,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    key_head = head // (HEADS // KEY_HEADS)
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    rows = block * OWN + tl.arange(0, OWN)
    is_real = rows < query_count
    query = load_rows(queries, rows, is_real, head, HEADS, KEY_SIZE, KEY_WIDTH)
    output = load_rows(outputs, rows, is_real, head, HEADS, VALUE_SIZE, VALUE_WIDTH)
    output_grad = load_rows(output_grads, rows, is_real, head, HEADS, VALUE_SIZE, VALUE_WIDTH)
    dot = tl.sum(output.to(tl.float32) * output_grad.to(tl.float32), 1)
    tl.store(dots + rows * HEADS + head, dot, mask=is_real)
    logsumexp = tl.load(logsumexps + rows * HEADS + head, mask=is_real, other=0.0) * LOG2_E
    total = tl.zeros((OWN, KEY_WIDTH), tl.float32)
    lists += block * list_width
    for MASKED in tl.static_range(2):
        for index in range(tl.load(lists) * MASKED, tl.load(lists + MASKED)):
            key_rows = tl.load(lists + 2 + index) * OTHER + tl.arange(0, OTHER)
            is_key = key_rows < key_count
            key = load_rows(keys, key_rows, is_key, key_head, KEY_HEADS, KEY_SIZE, KEY_WIDTH)
            value = load_rows(values, key_rows, is_key, key_head, KEY_HEADS, VALUE_SIZE, VALUE_WIDTH)
            scores = scores_of(tl.dot(query, tl.trans(key)), SCALE, SOFTCAP)
            weights = tl.exp2(scores - logsumexp[:, None])
            if MASKED:
                seen = _is_visible(
                    rows[:, None], key_rows[None, :], queries_2Q, keys_3K, query_stride, key_stride
                )
                weights = tl.where(seen, weights, 0.0)
            score_grads = weights * (tl.dot(output_grad, tl.trans(value)) - dot[:, None])
            total = tl.dot(_through_softcap(score_grads, scores, SOFTCAP).to(key.dtype), key, total)
    store_rows(query_grads, rows, is_real, head, total * SCALE, HEADS, KEY_SIZE)


@triton.jit(do_not_specialize=NEVER_SPECIALISED)
def key_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output_grads: tl.tensor,
    logsumexps: tl.tensor,
    dots: tl.tensor,
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    queries_2Q: tl.tensor,
    keys_3K: tl.tensor,
    lists: tl.tensor,
    query_count: tl.int32,
    key_count: tl.int32,
    query_stride: tl.int32,
    key_stride: tl.int32,
    list_width: tl.int32,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    key_head = head // (HEADS // KEY_HEADS)
    block = tl.program_id(1)
    key_rows = block * OWN + tl.arange(0, OWN)
    is_key = key_rows < key_count
    key = load_rows(keys, key_rows, is_key, key_head, KEY_HEADS, KEY_SIZE, KEY_WIDTH)
    value = load_rows(values, key_rows, is_key, key_head, KEY_HEADS, VALUE_SIZE, VALUE_WIDTH)
    key_total = tl.zeros((OWN, KEY_WIDTH), tl.float32)
    value_total = tl.zeros((OWN, VALUE_WIDTH), tl.float32)
    lists += block * list_width
    for MASKED in tl.static_range(2):
        for index in range(tl.load(lists) * MASKED, tl.load(lists + MASKED)):
            rows = tl.load(lists + 2 + index) * OTHER + tl.arange(0, OTHER)
            is_real = rows < query_count
            query = load_rows(queries, rows, is_real, head, HEADS, KEY_SIZE, KEY_WIDTH)
            output_grad = load_rows(output_grads, rows, is_real, head, HEADS, VALUE_SIZE, VALUE_WIDTH)
            logsumexp = tl.load(logsumexps + rows * HEADS + head, mask=is_real, other=0.0) * LOG2_E
            dot = tl.load(dots + rows * HEADS + head, mask=is_real, other=0.0)
            scores = scores_of(tl.dot(key, tl.trans(query)), SCALE, SOFTCAP)
            weights = tl.exp2(scores - logsumexp[None, :])
            if MASKED:
                seen = _is_visible(
                    rows[None, :], key_rows[:, None], queries_2Q, keys_3K, query_stride, key_stride
                )
                weights = tl.where(seen, weights, 0.0)
            value_total = tl.dot(weights.to(output_grad.dtype), output_grad, value_total)
            score_grads = weights * (tl.dot(value, tl.trans(output_grad)) - dot[None, :])
            key_total = tl.dot(
                _through_softcap(score_grads, scores, SOFTCAP).to(query.dtype), query, key_total
            )
    store_rows(key_grads, key_rows, is_key, head, key_total * SCALE, HEADS, KEY_SIZE)
    store_rows(value_grads, key_rows, is_key, head, value_total, HEADS, VALUE_SIZE)
