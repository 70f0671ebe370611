"""Sound attention kernels in the styles that people write them. They share no code with ours."""

import numpy as np

f32 = np.float32
LOG2E = f32(1.4426950408889634)


def answer_dtype(q):
    return np.float16 if q.itemsize == 1 else q.dtype


def kernel_from(attend):
    """A kernel with every feature, from `attend(scores, v, sink, dtype)` for one head."""

    def kernel(q, k, v, *, return_lse=False, page_table=None, **options):
        batch, heads, queries, _ = q.shape
        out = np.zeros((batch, heads, queries, v.shape[3]), f32)
        lse = np.zeros((batch, heads, queries), f32)
        for b, h in np.ndindex(batch, heads):
            kh, vh = h * k.shape[1] // heads, h * v.shape[1] // heads
            count = options["kv_len"][b] if "kv_len" in options else k.shape[2]
            j = np.arange(count)
            if page_table is None:
                keys, values = k[b, kh, j], v[b, vh, j]
            else:
                page, slot = page_table[b, j // k.shape[2]], j % k.shape[2]
                keys, values = k[page, kh, slot], v[page, vh, slot]
            scores = _scores(q[b, h].astype(f32), keys.astype(f32), (b, h, kh), q.shape, options)
            sink = options["sinks"][h] if "sinks" in options else f32(-np.inf)
            out[b, h], lse[b, h] = attend(scores, values.astype(f32), sink, q.dtype)
            if "v_descale" in options:
                out[b, h] *= options["v_descale"][b, vh]
        out = out.astype(answer_dtype(q))
        return (out, lse) if return_lse else out

    kernel.__name__ = attend.__name__
    return kernel


def _scores(q, k, where, shape, options):
    b, h, kh = where
    scale = f32(options.get("scale", shape[3] ** -0.5))
    for name, head in ("q_descale", h), ("k_descale", kh):
        scale *= options[name][b, head] if name in options else 1
    scores = (q * scale) @ k.T
    if cap := options.get("softcap"):
        scores = cap * (2 / (1 + np.exp(-2 / cap * scores)) - 1)

    def own(array):
        return array[b % len(array), h % array.shape[1], :, : len(k)]

    if "bias" in options:
        scores = scores + own(options["bias"]).astype(f32)
    past = np.broadcast_to(options.get("past_len", 0), shape[0])[b]
    ahead = np.arange(len(k)) - np.arange(len(q))[:, None] - past
    left, right = options.get("window", (None, None))
    right = 0 if options.get("causal") else right
    keep = (left is None or ahead >= -left) & (right is None or ahead <= right)
    return np.where(keep & (own(options["mask"]) if "mask" in options else True), scores, -np.inf)


def _narrow(probs, dtype):
    factor = f32(128 if dtype.itemsize == 1 else 1)
    factor *= 2 if dtype.itemsize == 1 and "fnuz" not in dtype.name else 1
    return (probs * factor).astype(dtype).astype(f32) / factor


def _safe(row_max):
    return np.where(np.isinf(row_max), 0, row_max)


def _divide(acc, total):
    return acc * (1 / np.where(total == 0, 1, total))[:, None]


@kernel_from
def two_passes(scores, v, sink, dtype):
    top = _safe(scores.max(1, initial=sink))
    weights = np.exp(scores - top[:, None])
    total = weights.sum(1) + np.exp(sink - top)
    return _divide(weights @ v, total), top + np.log(total)


@kernel_from
def normalised_first(scores, v, sink, dtype):
    """Unfused, with f32 logits. In FP8, P stays wide."""
    lse = np.logaddexp(np.logaddexp.reduce(scores.astype(float), 1, initial=-np.inf), sink)
    probs = np.exp(scores - _safe(lse).astype(f32)[:, None])
    return probs.astype(np.float16 if dtype.itemsize == 1 else dtype).astype(f32) @ v, lse


def _tiled(scores, v, sink, dtype, tile, *, backwards=False, lag=0, sums_rounded=False):
    scores, top = scores * LOG2E, np.full(len(scores), sink * LOG2E)
    total, acc = np.exp2(top - _safe(top)), np.zeros((len(scores), v.shape[1]), f32)
    for first in range(0, len(v), tile)[:: -1 if backwards else 1]:
        part = scores[:, first : first + tile]
        new_top = np.where(part.max(1) > top + lag, part.max(1), top)
        alpha, probs = np.exp2(top - _safe(new_top)), np.exp2(part - _safe(new_top)[:, None])
        rounded = _narrow(probs, dtype)
        total = total * alpha + (rounded if sums_rounded else probs).sum(1)
        acc, top = acc * alpha[:, None] + rounded @ v[first : first + tile], new_top
    return _divide(acc, total), (top + np.log2(total)) / LOG2E


@kernel_from
def backwards_in_base_2(scores, v, sink, dtype):
    return _tiled(scores, v, sink, dtype, 128, backwards=True)


@kernel_from
def sums_rounded_probs(scores, v, sink, dtype):
    return _tiled(scores, v, sink, dtype, 48, sums_rounded=True)


@kernel_from
def lagging_max(scores, v, sink, dtype):
    """The max is raised only when it is 2**8 behind, unless P has no room for that."""
    return _tiled(scores, v, sink, dtype, 64, lag=0 if dtype.itemsize == 1 else 8)


@kernel_from
def split_keys(scores, v, sink, dtype):
    """Each split's output is stored in the result's own type, and they are merged by lse."""
    size = max(-(-len(v) // 5), 1)
    parts = [
        _tiled(scores[:, first : first + size], v[first : first + size], f32(-np.inf), dtype, 256)
        for first in range(0, max(len(v), 1), size)
    ]
    outs = np.array([out for out, _ in parts]).astype(np.float16 if dtype.itemsize == 1 else dtype)
    lses = np.array([lse for _, lse in parts], f32)
    top = _safe(lses.max(0, initial=sink))
    lse = top + np.log(np.exp(lses - top).sum(0) + np.exp(sink - top))
    return (np.exp(lses - _safe(lse))[..., None] * outs.astype(f32)).sum(0), lse


@kernel_from
def one_key_at_a_time(scores, v, sink, dtype):
    """Plain running sums, as a first CUDA kernel has. `cumsum` adds strictly in order."""
    top = _safe(scores.max(1, initial=sink))
    weights = np.exp(scores - top[:, None])
    if not len(v):
        return 0, np.full(len(scores), sink)
    total = weights.cumsum(1)[:, -1] + np.exp(sink - top)
    acc = np.array([(row[:, None] * v).cumsum(0)[-1] for row in weights])
    return _divide(acc, total), top + np.log(total)


SOUND = (
    two_passes,
    normalised_first,
    backwards_in_base_2,
    sums_rounded_probs,
    lagging_max,
    split_keys,
    one_key_at_a_time,
)


def related_tokens(kind, rng, keys=3000, dim=32):
    """Inputs whose rounding errors are far from independent."""
    q, k, v = (rng.standard_normal((1, 1, length, dim)) for length in (24, keys, keys))
    if kind == "values are keys":
        return q * rng.choice([0.01, 0.1, 1], (24, 1)), k, k
    if kind == "opposite halves":
        return q / 50, k, v / 8 + np.sign(np.arange(keys) - keys / 2 + 0.5)[:, None] * v[:, :, :1]
    if kind == "equal channels":
        return q, k, v[..., :1].repeat(dim, 3)
    tokens = rng.zipf(1.3, keys) % keys if kind == "text" else rng.integers(kind, size=keys)
    return q, k[:, :, tokens], v[:, :, tokens]
