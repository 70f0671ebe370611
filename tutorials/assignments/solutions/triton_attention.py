"""FlashAttention in Triton. The handout is triton_attention.md."""

import triton
import triton.language as tl


@triton.jit
def row_lse(scores_ptr, lse_ptr, keys, BLOCK_KV: tl.constexpr):
    """lse[row] = log(sum(exp(scores[row]))), where scores is (rows, keys), finite and in f32.

    Each row has a program: row = tl.program_id(0).
    """
    # solution begins
    row = tl.program_id(0)
    row_max, row_sum = -float("inf"), 0.0
    for first in range(0, keys, BLOCK_KV):
        columns = first + tl.arange(0, BLOCK_KV)
        scores = tl.load(scores_ptr + row * keys + columns, columns < keys, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(scores - new_max))
        row_max = new_max
    tl.store(lse_ptr + row, row_max + tl.log(row_sum))
    # solution ends


@triton.jit
def attention(
    q_ptr,  # (heads, queries, DIM) in f16
    k_ptr,  # (heads // group, keys, DIM) in f16
    v_ptr,  # the same
    out_ptr,  # like q
    lse_ptr,  # (heads, queries) in f32
    queries,
    keys,
    past_len,  # query i sees the keys j <= i + past_len
    group,  # so many neighbouring query heads share a head of K and V
    scale,
    DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
):
    """head = tl.program_id(1), and the program's first query is tl.program_id(0) * BLOCK_Q."""
    # solution begins
    head, top = tl.program_id(1), tl.program_id(0) * BLOCK_Q
    rows, dims = top + tl.arange(0, BLOCK_Q), tl.arange(0, DIM)
    q_offsets = (head * queries + rows[:, None]) * DIM + dims
    q = tl.load(q_ptr + q_offsets, rows[:, None] < queries, 0.0)
    row_max = tl.full([BLOCK_Q], -float("inf"), tl.float32)
    row_sum, acc = tl.zeros([BLOCK_Q], tl.float32), tl.zeros([BLOCK_Q, DIM], tl.float32)

    stop = tl.minimum(keys, top + BLOCK_Q + past_len)  # what the last query sees
    for first in range(0, stop, BLOCK_KV):
        columns = first + tl.arange(0, BLOCK_KV)
        offsets = (head // group * keys + columns[:, None]) * DIM + dims
        k = tl.load(k_ptr + offsets, columns[:, None] < keys, 0.0)
        v = tl.load(v_ptr + offsets, columns[:, None] < keys, 0.0)
        visible = (columns < keys) & (columns <= rows[:, None] + past_len)
        scores = tl.where(visible, tl.dot(q, k.T) * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)  # -inf - -inf would be NaN
        probs, correction = tl.exp(scores - shift[:, None]), tl.exp(row_max - shift)
        acc = tl.dot(probs.to(tl.float16), v, acc * correction[:, None])
        row_max, row_sum = new_max, row_sum * correction + tl.sum(probs, 1)

    out = acc / tl.where(row_sum > 0, row_sum, 1.0)[:, None]
    tl.store(out_ptr + q_offsets, out, rows[:, None] < queries)
    tl.store(lse_ptr + head * queries + rows, row_max + tl.log(row_sum), rows < queries)
    # solution ends
