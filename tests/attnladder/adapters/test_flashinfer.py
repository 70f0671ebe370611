"""FlashInfer needs a GPU, so its conventions are spelled out here, one request at a time."""

import numpy as np
import pytest

import attnladder as al
from attnladder import adapters
from support import peer

Prefill = adapters.BatchPrefillWithPagedKVCacheWrapper
Decode = adapters.BatchDecodeWithPagedKVCacheWrapper
INDPTR, INDICES, LAST = np.int32([0, 2, 3, 6]), np.int32([5, 0, 3, 6, 1, 2]), np.int32([1, 4, 3])
SIZES = 6, 2, 8, 4  # heads, KV heads, head size, page size
SLOPES = 2.0 ** -np.array([2, 4, 6, 8, 1, 3])
RNG = np.random.default_rng(0)
CACHE = RNG.standard_normal((7, 2, 4, 2, 8), np.float32)
Q = RNG.standard_normal((7, 6, 8), np.float32)
MASK = RNG.random(2 * 5 + 1 * 4 + 4 * 11) < 0.8


def by_formula(q, qo_indptr, causal=False, window_left=99, custom_mask=None, **options):
    outs, logs = [], []
    for request, rows in enumerate(np.split(q, qo_indptr[1:-1])):
        pages = CACHE[INDICES[INDPTR[request] : INDPTR[request + 1]]]
        count = 4 * (len(pages) - 1) + LAST[request]
        k, v = (pages[:, at].reshape(-1, 2, 8)[:count].repeat(3, axis=1) for at in (0, 1))
        scores = np.einsum("mhd,nhd->hmn", rows, k.astype(float)) * options.get("sm_scale", 8**-0.5)
        i, j = np.ogrid[: len(rows), :count]
        if options.get("pos_encoding_mode"):
            scores += SLOPES[:, None, None] * (j - i)
        if cap := options.get("logits_soft_cap"):
            scores = cap * np.tanh(scores / cap)
        seen = j + len(rows) + window_left >= count + i
        if custom_mask is not None:
            own, custom_mask = np.split(custom_mask, [len(rows) * count])
            seen &= own.reshape(-1, count)
        elif causal:
            seen &= j + len(rows) <= count + i
        weights = np.exp(scores) * seen
        outs.append(np.einsum("hmn,nhd->mhd", weights / weights.sum(2, keepdims=True), v))
        logs.append(np.log2(weights.sum(2)).T)
    return np.concatenate(outs), np.concatenate(logs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "sm_scale": 0.2},
        {"causal": True, "window_left": 2, "logits_soft_cap": 1.5},
        {"window_left": 1},
        {"causal": True, "custom_mask": MASK},
        {"pos_encoding_mode": "ALIBI"},
        {"pos_encoding_mode": "ALIBI", "causal": True, "window_left": 3},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_prefill(layout, options):
    wrapper, qo_indptr = Prefill(None, layout), np.int32([0, 2, 3, 7])
    wrapper.plan(qo_indptr, INDPTR, INDICES, LAST, *SIZES, **options)
    found = wrapper.run(Q, CACHE.swapaxes(2, 3) if layout == "HND" else CACHE, return_lse=True)
    for actual, expected in zip(found, by_formula(Q, qo_indptr, **options), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_decode_writes_into_the_callers_buffer(library):
    wrap = np.asarray if library == "numpy" else peer("torch").from_numpy
    wrapper, out = Decode(None), np.zeros((3, 6, 8), np.float32)
    options = {"window_left": 5, "pos_encoding_mode": "ALIBI"}
    wrapper.plan(*map(wrap, (INDPTR, INDICES, LAST)), *SIZES, **options, q_data_type="float32")
    cache = wrap(CACHE[:, 0] * 2), wrap(CACHE[:, 1] / 4)
    _, lse = wrapper.run(wrap(Q[:3]), cache, k_scale=0.5, v_scale=4, out=wrap(out), return_lse=True)
    for actual, expected in zip((out, lse), by_formula(Q[:3], range(4), **options), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"last_page_len": [1, 0, 3]}, r"last_page_len\[1\] is 0"),
        ({"indptr": [0, 3, 2, 6]}, r"indptr\[2\] is 2, after 3"),
        ({"indptr": [0, 2, 3, 7]}, r"indptr\[3\] is 7, but indices has 6"),
        ({"indices": [5, 0, 3, 6, 1, 7]}, "7"),
        ({"page_size": 2, "last_page_len": 1}, "kv_layout NHD, paged_kv_cache has pages of 4"),
        ({"pos_encoding_mode": "ROPE_LLAMA"}, "ROPE_LLAMA"),
        ({"q_len_per_req": 2}, "takes no q_len_per_req"),
    ],
)
def test_bad_input_is_named(changes, message):
    def plan_and_run():
        pages = {"indptr": INDPTR, "indices": INDICES, "last_page_len": LAST, "page_size": 4}
        wrapper = Decode()
        wrapper.plan(**pages | changes, num_qo_heads=6, num_kv_heads=2, head_dim=8)
        wrapper.run(Q[:3], CACHE)

    with pytest.raises(ValueError, match=message):
        plan_and_run()


@pytest.mark.parametrize(
    "kernel",
    [
        adapters.from_flashinfer_prefill(Prefill(None, "HND"), "HND"),
        adapters.from_flashinfer_decode(Decode()),
    ],
    ids=["prefill", "decode"],
)
@pytest.mark.usefixtures("light_probes")
def test_ours_passes_through_both_directions(kernel, share_of_probes):
    share_of_probes(5)
    al.check(kernel, dtype="f16", features=kernel.features).raise_if_failed()
