"""FlashAttention in Triton. The handout is triton_attention.md."""

import triton
import triton.language as tl


@triton.jit
def row_lse(scores_ptr, lse_ptr, keys, BLOCK_KV: tl.constexpr):
    """lse[row] = log(sum(exp(scores[row]))), where scores is (rows, keys), finite and in f32.

    Each row has a program: row = tl.program_id(0).
    """
    tl.static_assert(False, "not written yet")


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
    tl.static_assert(False, "not written yet")
