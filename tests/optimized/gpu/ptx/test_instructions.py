"""Single instructions of PTX against NumPy and ml_dtypes. No NVIDIA package is needed."""

import ml_dtypes
import numpy as np
import pytest

from attnladder.reference.core.formats import BF16, E4M3FN, E5M2, F16, F32
from support.gpu.ptx import run_ptx

COUNT = 512
I32, U32, I64, F64 = np.int32, np.uint32, np.int64, np.float64


def apply(instruction, result, *operands):
    """Each thread gives one element of each operand to `instruction`."""
    data = np.zeros((len(operands[0]), 4), np.uint64)
    for column, operand in enumerate(operands):
        data[:, column] = operand.view(f"u{operand.itemsize}")
    if "%" not in instruction:
        instruction += " %D, " + ", ".join(["%A", "%B", "%C"][: len(operands)])
    loads = "ld.global.v2.b64 {%A, %B}, [%x]; ld.global.b64 %C, [%x+16];"
    run_ptx(f"{loads} {instruction}; st.global.b64 [%x+24], %D;", len(data), data=data)
    return data[:, 3].astype(f"u{np.dtype(result).itemsize}").view(result)


def values(dtype, seed):
    """Random bits, among which are the ends of the range, then ordinary numbers."""
    rng, size = np.random.default_rng(seed), np.dtype(dtype).itemsize
    bits = rng.integers(0, 256**size, COUNT, f"u{size}")
    bits[:64] = rng.choice(np.array([0, 1, 256**size - 1, 256**size // 2], bits.dtype), 64)
    found = bits.view(dtype)
    found[COUNT // 2 :] = (40 * rng.standard_normal(COUNT // 2)).astype(F32).astype(dtype)
    return found


def wide(x):
    return x.astype(F64)


@pytest.mark.parametrize(
    ("instruction", "dtype", "result", "expected"),
    [
        ("mad.lo.s32", I32, I32, lambda a, b, c: a * b + c),
        ("mul.hi.s32", I32, I32, lambda a, b: a.astype(I64) * b >> 32),
        ("mul.wide.u32", U32, np.uint64, lambda a, b: a.astype(np.uint64) * b),
        ("rem.s32", I32, I32, lambda a, b: np.where(b, np.fmod(a.astype(I64), b | (b == 0)), -1)),
        ("min.u32", U32, U32, lambda a, b: np.minimum(a, b)),
        ("max.s64", I64, I64, lambda a, b: np.maximum(a, b)),
        ("shr.s32", I32, I32, lambda a, b: a >> np.minimum(b.view(U32), 31)),
        ("shl.b32", U32, U32, lambda a, b: np.where(b < 32, a << b % 32, 0)),
        ("popc.b32", U32, U32, lambda a: np.bitwise_count(a)),
        ("bfe.s32 %D, %A, 4, 8", I32, I32, lambda a: (a >> 4).astype(np.int8)),
        ("bfi.b32 %D, %A, %B, 8, 4", U32, U32, lambda a, b: b & ~U32(0xF00) | (a & 15) << 8),
        ("prmt.b32 %D, %A, %B, 0x5432", U32, U32, lambda a, b: a >> 16 | b << 16),
        ("lop3.b32 %D, %A, %B, %C, 0xEA", U32, U32, lambda a, b, c: a & b | c),
        ("shf.l.wrap.b32 %D, %A, %B, 37", U32, U32, lambda a, b: b << 5 | a >> 27),
        ("szext.wrap.s32 %D, %A, 8", I32, I32, lambda a: a.astype(np.int8)),
        ("bmsk.clamp.b32 %D, 4, 8", U32, U32, lambda a: np.full_like(a, 0xFF0)),
        ("cvt.sat.s8.s32", I32, np.int8, lambda a: np.clip(a, -128, 127)),
        ("cvt.rzi.s32.f32", F32, I32, lambda a: np.nan_to_num(wide(a)).clip(-(2**31), 2**31 - 1)),
        ("cvt.rn.f32.s32", I32, F32, lambda a: a),
        ("cvt.rmi.f32.f32", F32, F32, lambda a: np.floor(a)),
        ("cvt.rn.f16.f32", F32, F16, lambda a: a),
        ("cvt.rn.bf16.f32", F32, BF16, lambda a: a),
        ("cvt.f32.f16", F16, F32, lambda a: a),
        ("cvt.rn.f32.f64", F64, F32, lambda a: a),
        ("cvt.rn.satfinite.e4m3x2.f32", F32, E4M3FN, lambda a, b: b.clip(-448, 448)),
        ("cvt.rn.satfinite.e5m2x2.f32", F32, E5M2, lambda a, b: b.clip(-57344, 57344)),
        ("cvt.rn.f16x2.e4m3x2", E4M3FN, F16, lambda a: wide(a)),
        ("add.rn.f32", F32, F32, lambda a, b: a + b),
        ("div.rn.f64", F64, F64, lambda a, b: a / b),
        ("fma.rn.f16", F16, F16, lambda a, b, c: wide(a) * wide(b) + wide(c)),
        ("mul.bf16", BF16, BF16, lambda a, b: wide(a) * wide(b)),
        ("max.f32", F32, F32, lambda a, b: np.where(a != a, b, np.where(b > a, b, a))),
        ("max.NaN.f16", F16, F16, lambda a, b: np.maximum(a, b)),
        ("mul.sat.f32", F32, F32, lambda a, b: np.nan_to_num(a * b).clip(0, 1)),
        ("min.NaN.xorsign.abs.f32", F32, F32,
         lambda a, b: np.minimum(abs(a), abs(b)) * np.where(np.signbit(a) ^ np.signbit(b), -1, 1)),
        ("setp.ltu.f32 %p, %A, %B; selp.b64 %D, 1, 0, %p", F32, U32, lambda a, b: ~(a >= b)),
        ("setp.ge.s64 %p, %A, %B; selp.b64 %D, 1, 0, %p", I64, U32, lambda a, b: a >= b),
    ],
)  # fmt: skip
def test_an_instruction_agrees_with_numpy(instruction, dtype, result, expected):
    with np.errstate(all="ignore"):
        operands = [values(dtype, seed) for seed in range(expected.__code__.co_argcount)]
        wanted, got = expected(*operands).astype(result), apply(instruction, result, *operands)
        if np.dtype(result).kind not in "iu":
            wanted, got = wide(wanted), wide(got)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("instruction", "dtype"), [("add.{}.f32", F32), ("cvt.{}.f16.f32 %D, %A", F16)]
)
def test_directed_roundings_bracket_the_exact_result(instruction, dtype):
    a, b = np.random.default_rng(0).standard_normal((2, COUNT), F32)
    exact = wide(a) + wide(b) * (dtype == F32)
    down, up, inwards = (apply(instruction.format(x), dtype, a, b) for x in ("rm", "rp", "rz"))
    assert ((down <= exact) & (exact <= up)).all()
    assert (up - down <= ml_dtypes.finfo(dtype).eps * np.maximum(abs(up), 1e-4) * 1.01).all()
    np.testing.assert_array_equal(inwards, np.where(exact < 0, up, down))


LANE = np.arange(32)


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("shfl.sync.bfly.b32 %d, %t, 5, 31, -1", LANE ^ 5),
        ("shfl.sync.down.b32 %d, %t, 3, 0x181f, -1", np.where(LANE % 8 < 5, LANE + 3, LANE)),
        ("shfl.sync.up.b32 %d, %t, 3, 0x1800, -1", np.where(LANE % 8 > 2, LANE - 3, LANE)),
        ("shfl.sync.idx.b32 %d, %t, 9, 0x181f, -1", LANE // 8 * 8 + 1),
        ("setp.lt.u32 %p, %t, 3; vote.sync.ballot.b32 %d, !%p, -1", 2**32 - 8),
        ("redux.sync.add.u32 %d, %t, -1", LANE.sum()),
        ("shr.u32 %a, %t, 4; match.any.sync.b32 %d, %a, -1", 0xFFFF << LANE // 16 * 16),
        ("setp.gt.u32 %p, %t, 6; bar.red.popc.u32 %d, 0, %p", 25),
        ("setp.gt.u32 %p, %t, 6; @%p ret; activemask.b32 %d", 127 * (LANE < 7)),
        ("elect.sync %a|%p, -1; selp.b32 %d, 1, 0, %p", LANE == 0),
        ("st.shared.u32 [tile], 0; bar.sync 0; atom.shared.inc.u32 %d, [tile], 9", LANE % 10),
    ],
)
def test_what_a_warp_does_together(instruction, expected):
    data, _ = run_ptx(f"{instruction}; st.global.u32 [%x], %d;")
    np.testing.assert_array_equal(data[:, 0], expected)
