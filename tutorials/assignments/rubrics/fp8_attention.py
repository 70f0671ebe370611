"""The rubric of `fp8_attention`."""

from dataclasses import replace
from typing import Any

import numpy as np

from attnladder.reference.core.formats import BF16, E4M3FN, F32, F64, FORMATS, Array
from attnladder.reference.core.precision import Precision
from attnladder.reference.core.quantization import quantize
from attnladder.reference.oracle.contract import Contract, declare
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.patterns import identity
from attnladder.reference.oracle.trial import Subject
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Student, Wrong

FP8 = FORMATS[E4M3FN]
MOST_SCORES = 25_000
FEW_ROUNDINGS = 1e-5  # in f32


def _contract(precision: Precision) -> Contract:
    return declare(E4M3FN, precision=precision, limits={"always": "descale"})


LOSING_THE_TAIL = _contract(Precision(probs_scale=1, normalised_probs=True))
KEEPING_THE_TAIL = _contract(Precision(probs_scale=128))


def _as_fp8(value: Any, what: str, shape: tuple[int, ...]) -> Array:
    array = judging.as_array(value, what, shape)
    if array.dtype != E4M3FN:
        raise Wrong(f"{what} has dtype {array.dtype}, expected {E4M3FN}")
    return array.astype(F64)


def cast(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    sizes = [*2 ** rng.uniform(-11, 8.8, 400), 0, 448, 460, 470, 1e4, np.inf, np.nan]
    x = np.array([sizes, np.negative(sizes)], F32)
    found = _as_fp8(student.call("to_fp8", x).returned, "the result", x.shape)
    expected = quantize(x, descale=1.0)[0].astype(F64)
    for place in map(tuple, np.argwhere(~np.isclose(found, expected, 0, 0, equal_nan=True))):
        raise Wrong(f"{x[place]:g} becomes {found[place]:g}, expected {expected[place]:g}")
    return f"right on {x.size} values"


def scales(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    sizes = np.logspace(4, -4, 12, dtype=F32).reshape(3, 4, 1, 1)  # every seed has the extremes
    x = rng.standard_normal((3, 4, 9, 8), F32) * sizes
    x[0, 1], x[1, 2] = -np.abs(x[0, 1]), 0
    stored, descale = judging.as_tuple(student.call("quantize", x).returned, "stored", "descale")
    stored, descale = (
        _as_fp8(stored, "stored", x.shape),
        judging.as_array(descale, "descale", (3, 4)),
    )
    if not (0 < descale[1, 2] < np.inf) or stored[1, 2].any():
        raise Wrong(
            f"a head of zeros gets the descale {descale[1, 2]:g} and is stored as "
            f"{stored[1, 2].max():g}; it needs a positive descale, and zeros"
        )
    exact = quantize(x, per="head")[1].astype(F64)
    exact[1, 2] = descale[1, 2]
    hint = f"each head's largest magnitude, of either sign, is {FP8.largest:g} times its descale"
    judging.require_close(descale, exact, "descale", hint, FEW_ROUNDINGS * exact)
    scaled = x / exact[:, :, None, None]
    bound = (FP8.roundoff + FEW_ROUNDINGS) * np.abs(scaled) + FP8.underflow
    judging.require_close(stored, scaled, "stored", "it is x / descale, rounded", bound)
    return "right on 12 heads"


def rotation(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    for dim in 2, 16, 128:
        eye = np.eye(dim, dtype=F32)
        matrix = judging.as_array(student.call("rotate", eye).returned, "the result", eye.shape)
        hint = f"R is rotate(np.eye({dim})). It must "
        judging.require_close(
            matrix @ matrix.T, eye, "(R @ R.T)", hint + "leave each q . k as it was", FEW_ROUNDINGS
        )
        judging.require_close(
            np.abs(matrix),
            np.full(eye.shape, dim**-0.5),
            "abs(R)",
            hint + "spread an outlier evenly over the channels",
            FEW_ROUNDINGS,
        )
        x = rng.standard_normal((2, 3, 5, dim), F32)
        found = student.call("rotate", x).returned
        hint += "be the same in every call, or Q and K would be rotated apart"
        judging.require_close(found, x @ matrix, "rotate(x)", hint, dim * FEW_ROUNDINGS)
    return "orthogonal and even at 3 sizes"


def _require_whole_weight(student: Student) -> None:
    """The oracle knows no mistake in P's factor, and would guess at others."""
    one, descale = np.ones((1, 1, 1, 4), E4M3FN), np.ones((1, 1), F32)
    out = student.call("attention", one, one, one, descale, descale, descale).returned
    hint = (
        "there is one key, whose value is 1, and every descale is 1. "
        f"P's factor must be at most {FP8.largest:g}, and must be taken out again once"
    )
    judging.require_close(out, one.astype(F64), "out", hint, FP8.roundoff)


def _require_probes(student: Student, contract: Contract, seed: int, *families: str) -> str:
    """The oracle passes it, and its weights are as coarse as FP8 makes them."""
    _require_whole_weight(student)
    found = judging.require_oracle(
        student, judging.attend_in_python, contract, seed, MOST_SCORES, families
    )
    case = Recipe("weights", 32, 64, (identity,)).case(contract, seed)
    subject = Subject(
        lambda *operands, **options: judging.attend_in_python(student, *operands, **options)[0]
    )
    if not subject.try_on(replace(case, precision=Precision(probs=BF16))).fault:
        raise Wrong(
            "its weights are too exact to have been in FP8: round P before multiplying by V"
        )
    return found


def attention(student: Student, seed: int) -> str:
    found = _require_probes(student, LOSING_THE_TAIL, seed)
    x, descale = np.ones((1, 1, 32, 8), E4M3FN), np.ones((1, 1), F32)
    made = student.drive("products.multiplications_in_fp8", "attention", *[x] * 3, *[descale] * 3)
    needed = 2 * 32 * x.size
    if made < needed:
        raise Wrong(
            f"multiplications in `product`: {made:,}, where the two products take {needed:,}\n"
            "Give it the stored FP8 values both times, and apply the descales to its results"
        )
    return found


def tail(student: Student, seed: int) -> str:
    return _require_probes(student, KEEPING_THE_TAIL, seed, "spike", "identity", "logits")


def memory(student: Student, seed: int) -> str:
    case = judging.long_row(KEEPING_THE_TAIL, seed)
    found = judging.require_little_memory(student, judging.attend_in_python, case)
    descales = {f"{name}_descale": np.ones((1, 1), F32) for name in "qkv"}
    judging.require_one_pass(student, E4M3FN, seed, **descales)
    return f"one pass; {found}"


ASSIGNMENT = Assignment(
    "fp8_attention.py",
    (
        *(Part(cast, 1), Part(scales, 2), Part(rotation, 1)),
        *(Part(attention, 3), Part(tail, 2), Part(memory, 1)),
    ),
)
