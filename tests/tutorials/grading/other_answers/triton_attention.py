"""In base 2, with a helper, tiles taken from last to first, and a finite start for the max."""

import triton
import triton.language as tl


@triton.jit
def row_lse(scores_ptr, lse_ptr, keys, BLOCK_KV: tl.constexpr):
    # Each place of the tile has a max and a sum of its own, and they meet at the end.
    places = tl.arange(0, BLOCK_KV)
    top, total = tl.full([BLOCK_KV], -1e30, tl.float32), tl.zeros([BLOCK_KV], tl.float32)
    for tile in range(tl.cdiv(keys, BLOCK_KV)):
        at = tile * BLOCK_KV + places
        x = tl.load(scores_ptr + tl.program_id(0) * keys + at, at < keys, -float("inf"))
        higher = tl.maximum(top, x)
        top, total = higher, total * tl.exp(top - higher) + tl.exp(x - higher)
    peak = tl.max(top)
    tl.store(lse_ptr + tl.program_id(0), peak + tl.log(tl.sum(total * tl.exp(top - peak))))


@triton.jit
def rows_of(pointer, rows, count, DIM: tl.constexpr):
    return tl.load(pointer + rows[:, None] * DIM + tl.arange(0, DIM), rows[:, None] < count, 0.0)


@triton.jit
def attention(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, queries, keys, past_len, group, scale,
    DIM: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr,
):  # fmt: skip
    h, i = tl.program_id(1), tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    q = rows_of(q_ptr + h * queries * DIM, i, queries, DIM)
    m, s = tl.full([BLOCK_Q], -1e30, tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    o = tl.zeros([BLOCK_Q, DIM], tl.float32)
    seen = tl.maximum(tl.minimum((tl.program_id(0) + 1) * BLOCK_Q + past_len, keys), 0)
    for tile in range(tl.cdiv(seen, BLOCK_KV) - 1, -1, -1):
        j = tile * BLOCK_KV + tl.arange(0, BLOCK_KV)
        x = tl.dot(q, rows_of(k_ptr + h // group * keys * DIM, j, keys, DIM).T)
        x = tl.where(j <= tl.minimum(i + past_len, keys - 1)[:, None], x, -float("inf"))
        x *= scale * 1.4426950408889634
        higher = tl.maximum(m, tl.max(x, 1))
        p, fade = tl.exp2(x - higher[:, None]), tl.exp2(m - higher)
        v = rows_of(v_ptr + h // group * keys * DIM, j, keys, DIM)
        m, s, o = higher, s * fade + tl.sum(p, 1), o * fade[:, None] + tl.dot(p.to(v.dtype), v)
    o = tl.where(s[:, None] > 0, o / s[:, None], 0.0)
    at = h * queries + i
    tl.store(out_ptr + at[:, None] * DIM + tl.arange(0, DIM), o, i[:, None] < queries)
    tl.store(lse_ptr + at, (m + tl.log2(s)) * 0.6931471805599453, i < queries)
