"""`attention`: arrays in, one rung, arrays out."""

from typing import Any

import numpy as np

from attnladder import foreign, on_device
from attnladder.reference.core.config import Config
from attnladder.reference.core.formats import Array
from attnladder.reference.problem import Problem
from attnladder.rungs import choose


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    past_len: Any = None,
    kv_len: Any = None,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    page_table: Any = None,
    layout: str = "bhsd",
    out_dtype: Any = None,
    return_lse: bool = False,
    rung: str = "auto",
    threads: int | None = None,
    config: Config | None = None,
) -> Any:
    """Compute `softmax(scale * q @ k.T) @ v` for every batch and head.

    The arrays may be NumPy's, PyTorch's, JAX's or CuPy's, and the result is of q's kind.

    Args:
        q: (B, H, M, D), with any strides, in f64, f32, f16, bf16 or FP8.
        k: (B, Hk, N, D). `Hk` divides `H`, and head `h` reads K head `h // (H // Hk)`.
        v: (B, Hv, N, Dv). `Hv` divides `H`, and need not equal `Hk`.
        scale: Multiplies `q.k`. The default is `1 / sqrt(D)`.
        causal: Query `i` sees the keys `j <= i + past_len`.
        past_len: Where the first query stands among the keys: an int, one per batch, or "end".
            `causal` and `window` need it, unless `M == N` and there is no `kv_len`.
        kv_len: The count of valid keys: an int or one per batch.
        window: `(left, right)` keeps `-left <= j - (i + past_len) <= right`. None is an open side.
        mask: Boolean, broadcast to (B, H, M, N). True keeps a key.
        bias: Added to the scores after the cap, broadcast to (B, H, M, N).
        softcap: Scores become `softcap * tanh(score / softcap)`. None or 0 is off.
        sinks: (H,): one more logit for each head, which counts only in the denominator.
        q_descale: Stored Q times this is the real Q: a scalar or (B, H).
        k_descale: The same for K: a scalar or (B, Hk).
        v_descale: The same for V: a scalar or (B, Hv).
        page_table: (B, pages) of indices. k and v are then (all pages, heads, page size, dim),
            `kv_len` is required, and entries past it are ignored.
        layout: "bshd" swaps axes 1 and 2 of q, k, v and the output, and of nothing else.
        out_dtype: The default is Q's dtype, f16 where Q is FP8, and f64 on the rung "exact".
        return_lse: Also return the natural log of each row's denominator, (B, H, M).
        rung: The implementation. "auto" is the fastest that takes the problem.
        threads: The most threads that the rung "cpu" may use.
        config: The matrix instruction and tile sizes of each product.

    Returns:
        `out`, (B, H, M, Dv), or `(out, lse)`. A row that sees no key has out 0, and as its lse
        its sink or `-inf`.
    """
    options: dict[str, Any] = {
        "scale": scale,
        "causal": causal,
        "past_len": past_len,
        "kv_len": kv_len,
        "window": window,
        "softcap": softcap,
        "sinks": sinks,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "page_table": page_table,
        "layout": layout,
        "out_dtype": out_dtype,
        "threads": threads,
        "config": config,
    }
    if type(q) is type(k) is type(v) is np.ndarray:
        out, lse = _on_host(rung, Problem(q, k, v, mask=mask, bias=bias, **options))
        return (out, lse) if return_lse else out

    arrays = {"q": q, "k": k, "v": v, "mask": mask, "bias": bias}
    options = foreign.operands(**options)
    if on_device.is_on_gpu(q) and (result := on_device.attend(rung, arrays, options)):
        return result if return_lse else result[0]
    out, lse = _on_host(rung, Problem(**foreign.operands(**arrays), **options))
    return (foreign.like(q, out), foreign.like(q, lse)) if return_lse else foreign.like(q, out)


def _on_host(rung: str, problem: Problem) -> tuple[Array, Array]:
    out, lse, _ = choose(rung, problem).run(problem)
    return out if problem.layout == "bhsd" else out.swapaxes(1, 2), lse
