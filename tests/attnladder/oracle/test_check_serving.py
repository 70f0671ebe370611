"""`check` on serving kernels: what they are given, and that sound ones pass."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.oracle.contract import FEATURES, declare
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.mistakes.flash_backward import FlashBackward
from attnladder.reference.oracle.probes.draft import Recipe
from support import peer

pytestmark = pytest.mark.usefixtures("light_probes")
ALL = [name for name in FEATURES if name != "batch_invariant"]


def one_by_one(q, k, v, *, layout, cu_seqlens_q, cu_seqlens_k, causal=False, past_len=None):
    """A packed kernel as FlashAttention has it: the last query stands at the last key."""
    out = np.full((*q.shape[:2], v.shape[2]), np.nan, q.dtype)
    for rows, keys in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        own = q[None, slice(*rows)], k[None, slice(*keys)], v[None, slice(*keys)]
        out[slice(*rows)] = al.attention(*own, layout="bshd", causal=causal, past_len="end")[0]
    return out


PACKED = {"features": ["causal", "gqa"], "limits": {"always": ["varlen"], "alignment": "end"}}


@pytest.mark.parametrize(
    ("kernel", "dtype", "kv_dtype"),
    [
        (al.attention, "f32", None),
        (al.attention, "bf16", "int8"),
        (al.attention, "f16", "e2m1"),
        (Flash(), "bf16", "e4m3fn"),
    ],
    ids=["f32", "int8", "e2m1", "the library"],
)
def test_sound_kernels_pass_with_every_feature(kernel, dtype, kv_dtype, share_of_probes):
    share_of_probes(11)
    al.check(kernel, dtype=dtype, kv_dtype=kv_dtype, features=ALL, strict=True).raise_if_failed()


@pytest.mark.parametrize("backward", [al.attention_backward, FlashBackward(), "autograd"])
def test_sound_gradients_pass(backward, share_of_probes):
    share_of_probes(17)
    arrays = peer("torch").__name__ if backward == "autograd" else "numpy"
    features = ["varlen", "q_len", "alibi", "causal", "gqa"]
    report = al.check(
        al.attention, dtype="f32", features=features, backward=backward, arrays=arrays
    )
    report.raise_if_failed()


def test_a_gradient_may_lose_each_of_its_subnormal_terms():
    """The second key's weight is 5e-38 in each row, and a fifth of that is flushed to zero."""
    q, grad_out = np.ones((1, 1, 40, 1), "f"), np.full((1, 1, 40, 1), 0.2, "f")
    k, v = np.array([[0, -85.9], [1, 2]], "f").reshape(2, 1, 1, 2, 1)
    out, lse = al.attention(q, k, v, return_lse=True)
    (dv,) = al.attention_backward(grad_out, q, k, v, out, lse, wrt=["v"])
    dv[0, 0, 1] = 0
    al.assert_gradients_close([dv], grad_out, q, k, v, wrt=["v"])


def test_rows_after_the_last_sequence_are_a_note(few_probes):
    few_probes("varlen")
    report = al.check(one_by_one, dtype="f32", **PACKED)
    assert report.ok
    assert [note.mistake for note in report.notes] == ["rows_after_last_sequence"]


def test_a_packed_failure_is_shown_saved_and_replayed_as_it_was_called(few_probes, tmp_path):
    def ignores_k_offsets(q, k, v, **options):
        return one_by_one(q, k, v, **options | {"cu_seqlens_k": options["cu_seqlens_q"]})

    few_probes("varlen-two", "varlen-decodes")
    case = al.check(ignores_k_offsets, dtype="f32", **PACKED).failures[0].case
    assert "layout='thd', cu_seqlens_q=[0, " in repr(case)
    case.save(tmp_path / "case.npz")
    assert not al.replay(ignores_k_offsets, tmp_path / "case.npz")
    assert al.replay(one_by_one, tmp_path / "case.npz")


def test_an_mla_kernel_that_never_looks_at_v_passes(share_of_probes):
    def mla(q, k, v, **options):
        assert k.shape[1] == 1
        assert np.shares_memory(k, v)
        return al.attention(q, k, k[..., :512], **options)

    share_of_probes(7)
    limits = {"head_sizes": [(576, 512)]}
    report = al.check(mla, dtype="bf16", features=["latent", "causal", "paged"], limits=limits)
    assert report.verdict == "pass"


def test_invariance_is_probed_in_each_option_s_decode(few_probes, monkeypatch):
    monkeypatch.undo()  # this probe is a heavy one
    few_probes("invariant-decodes-key_indices")

    def has_another_path_alone(q, k, v, key_indices=None):
        is_split = key_indices is not None and q.shape[:3:2] == (1, 1) and key_indices.size > 512
        return al.attention(
            q, k, v, key_indices=key_indices, rung="online" if is_split else "cython-tiled"
        )

    features = ["batch_invariant", "key_indices"]
    report = al.check(has_another_path_alone, dtype="f32", features=features)
    assert [failure.mistake for failure in report.failures] == ["depends_on_batch"]


def test_cpu_is_not_invariant_on_two_threads(few_probes, monkeypatch):
    monkeypatch.undo()
    few_probes("invariant-one-head")
    report = al.check(partial(al.attention, threads=2), dtype="f32", features=["batch_invariant"])
    assert [failure.mistake for failure in report.failures] == ["depends_on_batch"]


def test_invariance_tells_a_rung_that_splits_by_the_batch(few_probes):
    few_probes("invariant-5x", "invariant-beside")
    check = partial(al.check, dtype="bf16", features=["batch_invariant", "kv_len"])
    assert check(partial(al.attention, rung="cython-tiled")).verdict == "pass"

    def splits_alone(q, k, v, kv_len=None):
        if len(q) > 1 or kv_len is not None:
            return al.attention(q, k, v, kv_len=kv_len, rung="cython-tiled")
        halves = zip(*(np.array_split(x, 2, axis=2) for x in (k, v)), strict=True)
        parts = [al.attention(q, *half, return_lse=True, out_dtype="f32") for half in halves]
        return al.merge(parts)[0].astype(q.dtype)

    assert [each.mistake for each in check(splits_alone).failures] == ["depends_on_batch"]


@pytest.mark.parametrize(("size", "blocks", "bits"), [(32, 2, 1), (16, 4, 4), ("token", 1, 24)])
def test_block_scales_are_what_their_format_can_hold(size, blocks, bits, tmp_path):
    contract = declare("f16", "e2m1", ["block_scales"], limits={"block_sizes": size})
    Recipe("any").case(contract, 0).save(tmp_path / "case.npz")
    case = al.Case.load(tmp_path / "case.npz")
    scales = case.options["k_descale"]
    assert (case.k.dtype.name, scales.shape[3]) == ("float4_e2m1fn", blocks)
    assert (np.frexp(scales)[0] * 2**bits % 1 == 0).all()
    assert len(np.unique(scales)) > 2


@pytest.mark.parametrize("broken", [False, True])
def test_limits_hold_for_each_packed_sequence_even_while_shrinking(broken, few_probes):
    seen = []

    def kernel(q, k, v, **options):
        seen.append([np.diff(options[f"cu_seqlens_{name}"]) for name in "qk"])
        return one_by_one(q, k, v * np.float32(1.5 if broken else 1), **options)

    few_probes("varlen")
    limits = PACKED["limits"] | {"square": True, "query_multiple": 4, "empty_rows": False}
    assert al.check(kernel, dtype="f32", limits=limits | {"max_keys": 64}).ok != broken
    for queries, keys in seen:
        assert (queries == keys).all()
        assert queries.all()
        assert not (queries % 4).any()
