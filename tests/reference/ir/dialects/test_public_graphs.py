"""The public `migraphx` and TOSA modules, unlifted, against formulas read off each by hand."""

from typing import NamedTuple

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import F32, F64, FORMATS
from attnladder.reference.oracle.compare import compare
from support import shared_file

ROWS = slice(-64, None)  # of a long module, the formula checks these queries
F16_SCALE = float(np.float16(128**-0.5))


class Meaning(NamedTuple):
    """`softmax(logits(q @ k.mT)) @ v`. `heads` lays the module's result out as that is."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    scale: object = 1.0
    bias: object = 0.0
    keep: object = True
    heads: object = lambda out: out
    rounds_k: bool = False  # the scale is applied to K
    exp: bool = False  # of the scaled scores

    def expected(self, dtype, accumulator):
        """Out and lse, each with a bound that counts the roundings to `dtype` on the way."""
        u, u_sum = FORMATS[dtype].roundoff, FORMATS[accumulator].roundoff
        shape = (*self.q.shape[:-1], self.k.shape[-2])
        scale, bias, keep = (
            np.broadcast_to(x, shape)[..., ROWS, :] for x in (self.scale, self.bias, self.keep)
        )
        q, size_v = self.q[..., ROWS, :], np.abs(self.v)
        scores, uncancelled = scale * (q @ self.k.mT), np.abs(scale) * (abs(q) @ abs(self.k).mT)
        error = (q.shape[-1] * u_sum + self.rounds_k * u) * uncancelled + 3 * u * np.abs(scores)
        if self.exp:
            scores = np.exp(scores)
            error = scores * (np.expm1(error) + 4 * u)
        logits = np.where(keep, scores + bias, -np.inf)
        row_max = logits.max(-1, keepdims=True)
        lse = row_max + np.log(np.exp(logits - row_max).sum(-1, keepdims=True))
        probs = np.exp(logits - lse)
        # Adding the bias, subtracting the max or the lse, and exp.
        error += u * (2 * np.abs(bias) + np.abs(scores) + np.abs(scores + bias - lse) + 4)
        rise = np.where(probs > 0, probs * np.expm1(np.minimum(error, 1e2)), 0)
        total = rise.sum(-1, keepdims=True) + shape[-1] * u_sum + u * (4 + 2 * np.abs(lse))
        bound = (rise + probs * total + FORMATS[dtype].underflow) @ size_v
        return (probs @ self.v, bound), (lse, total)


def heads_of(count):
    return lambda out: out.reshape(*out.shape[:2], count, -1).swapaxes(1, 2)


def keys(count):
    return np.arange(count)


def causal(rows, count):
    return np.tri(rows, count, dtype=bool)


def decode(qkv, k, v, keep, scale=F16_SCALE):
    count = k.shape[1]
    return Meaning(qkv[:, :count], k, v, scale, keep=keep, heads=heads_of(count))


def grouped(v, q, k):
    return Meaning(q, k.repeat(2, 1), v.repeat(2, 1))


def split_prefix_causal(qkv, k, last, v, past):
    """As written, not as meant: the causal mask's rows land on splits, and its splits on rows."""
    mask = (keys(4) <= np.arange(2)[:, None] + past).reshape(2, 2, 2)
    return Meaning(
        np.broadcast_to(qkv[:, :2, None], (2,) * 5),
        *(x.reshape((2,) * 5) for x in (k, v)),
        scale=0.5,
        keep=mask & (keys(4) <= last).reshape(2, 1, 2, 1, 2),
        heads=lambda out: out.reshape((2,) * 5).transpose(0, 3, 1, 2, 4),
    )


def cross(q, k, v):
    q, k, v = (heads_of(10)(x).reshape(20, -1, 64) for x in (q, k[..., :640], v[..., 640:]))
    return Meaning(q, k, v, 0.125)


def plain(q, k_transposed, v, *rest, **named):
    return Meaning(q, k_transposed.mT, v, *rest, **named)


def buddy(q, k_transposed, mask, v):
    return plain(q, k_transposed, v[0], 1 / float(np.float32(11.3137083)), mask[0])


BUDDY_SCALE = float(np.float32(0.0883883461))
MIGRAPHX = {
    "attention": plain,
    "attention.tensor-syntax": plain,
    "attention-causal-add-non-inf-bf16": lambda k, q, v: Meaning(
        q, k, v, 0.353515625, np.where(causal(8, 8), 0, -9984), rounds_k=True
    ),
    "attention-causal-inverted-where-non-inf": lambda q, k, v: Meaning(
        q, k, v, 0.353515625 * causal(8, 8), np.where(causal(8, 8), 0, -1e4)
    ),
    "attention-causal": lambda qkv, k, v: decode(qkv, k, v, causal(2, 64)),
    "attention-first-gemm-i8-f16": lambda q, k, v, bias, scale: plain(q, k, v, scale, bias),
    "attention-flash-decoding-3d": lambda q, k, v: Meaning(
        np.stack([q, q], 1), k.reshape(1, 2, 128, 256), v.mT.reshape(1, 2, 128, 256)
    ),
    "attention-flash-decoding-kvcache-prefix-causal": split_prefix_causal,
    "attention-gqa": grouped,
    "attention-lse": grouped,
    "attention-kvcache-causal-no-greater": lambda last, qkv, k, v: decode(
        qkv, k, v, causal(4, 256) & (keys(256) <= last)
    ),
    "attention-kvcache": lambda qkv, k, v, last: decode(
        qkv, k, v, keys(1024) <= last[..., None, None]
    ),
    "attention-kvcache.old-ge": lambda qkv, k, v, count: decode(
        qkv, k, v, keys(1024) < count[..., None, None]
    ),
    "attention-padded-complex-tree-elemwise": lambda q, k, v, a, b, c, d, unused: plain(
        q, k, v, a - b, c + d
    ),
    "attention-padded-const-scale": lambda q, k, v: plain(q, k, v, 0.125),
    "attention-padded-scale-and-bias": plain,
    "attention-padded-scale-bias-exp": lambda *arguments: plain(*arguments, exp=True),
    "attention-scale-reshape-4d": lambda v, scale, q, k: Meaning(q, k, v, scale),
    "attention-sdxl-cross-attention": cross,
    # Its length is clipped to [4, 4], and its window reaches 3 keys back.
    "attention-sliding-window-kvcache": lambda last, qkv, k, v: decode(
        qkv, k, v, np.isin(keys(8), [1, 2, 3, 4]), 0.5
    ),
    "attention-small-decode": lambda qkv, k, v, last: decode(
        heads_of(6)(qkv), k, v, keys(4) <= last, 1.0
    ),
    "attention-softmax-f16-cpu-precision": lambda q, k, v: Meaning(q, k, v, 0.125),
    "attn-where": lambda q, k, mask, fill, v: Meaning(
        q, k, v, 0.125 * (mask != 0), fill * (mask == 0)
    ),
}
TOSA = {
    "attention": buddy,
    "attention.2025-11": buddy,
    "gqa-attention": lambda q, k, v, mask: Meaning(
        q, k.repeat(6, 1), v.repeat(6, 1), BUDDY_SCALE, mask
    ),
    "mhsa-core": lambda a, b, mask, x, unused: Meaning(
        x, x, x, BUDDY_SCALE, mask, heads=heads_of(12)
    ),
}
MEANINGS = {f"migraphx/mixr-{name}.mlir": meaning for name, meaning in MIGRAPHX.items()} | {
    f"tosa/next-{name}.mlir": meaning for name, meaning in TOSA.items()
}


@pytest.mark.parametrize("file", MEANINGS)
def test_a_public_module_means_its_formula(file):
    program = al.load(shared_file(f"ir/{file}"))
    arguments = program.random_inputs(seed=1)
    meaning = MEANINGS[file](*(argument.astype(F64) for argument in arguments))
    for rung in ("interpreter", "exact"):
        out, *lse = program.run(*arguments, rung=rung)
        accumulator = F64 if rung == "exact" else F32
        with np.errstate(invalid="ignore"):
            expected = meaning.expected(out.dtype, accumulator)
        for found, (wanted, bound) in zip([meaning.heads(out), *lse], expected, strict=False):
            found, seen = found[..., ROWS, :], ~np.isnan(wanted)
            assert seen.any()
            assert np.isnan(found[~seen]).all()  # rows that see no key
            share = 2 if rung == "exact" else 1  # the formula is itself computed in float64
            comparison = compare(found[seen], wanted[seen], share * bound[seen])
            assert comparison.ok, comparison.explain(rung)


def test_every_public_module_has_a_formula():
    folder = shared_file("ir")
    found = [*folder.glob("migraphx/*.mlir"), *folder.glob("tosa/*.mlir")]
    assert {path.relative_to(folder).as_posix() for path in found} == set(MEANINGS)


def test_the_ill_formed_module_is_refused():
    reason = r":8:10: migraphx.reshape: a 64x64 cannot be reshaped to \[64, 128\]"
    with pytest.raises(al.IRError, match=reason):
        al.load(shared_file("ir/migraphx/ill-formed/mixr-attention-int4.mlir"))
