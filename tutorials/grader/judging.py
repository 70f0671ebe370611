"""The checks that several rubrics share. Each raises `Wrong`, with feedback."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, Array, DType
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.compare import compare
from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes import recipes
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.patterns import edges, spread
from attnladder.reference.oracle.run import examine
from attnladder.reference.oracle.trial import Subject
from attnladder.tutorials.grader.student import Change, Reply, Student, Wrong, brief

Attend = Callable[..., tuple[Any, Reply]]
"""`(student, q, k, v, **options)` in the oracle's terms. Gives the result and its reply."""

FINDINGS_SHOWN = 2
LONG_ROW = 1 << 18  # keys. One query's scores then take 1 MiB, and more than a thread's stack
MOST_BYTES = 768 << 10
WATCHED_KEYS = 1 << 15  # where passes are counted: several tiles, of any size that memory allows
# The oracle's advice on how to declare a kernel, which a student cannot follow, and its guesses
# from a few of the probes, which a student would take for facts.
_NOT_FOR_STUDENTS = re.compile(
    r"\n.*(`limits`|`arrays`|precision=|of them it looks as if).*|; if that is meant.*"
)


def as_array(value: Any, what: str, shape: tuple[int, ...]) -> Array:
    if not isinstance(value, np.ndarray):
        raise Wrong(f"{what} is {type(value).__name__}, not a NumPy array")
    if value.shape != shape:
        raise Wrong(f"{what} has shape {value.shape}, expected {shape}")
    return value


def as_tuple(value: Any, *names: str) -> list[Any]:
    if not isinstance(value, list) or len(value) != len(names):
        raise Wrong(f"it must return ({', '.join(names)})")
    return value


def require_close(
    actual: Any, expected: Array, what: str, hint: str, bound: Array | float = 0.0
) -> None:
    """Every element is within `bound` of `expected`, and by default equal to it."""
    try:
        actual = as_array(actual, what, expected.shape)
    except Wrong as wrong:
        raise Wrong(f"{wrong}\n{hint}") from None
    comparison = compare(actual, expected, np.asarray(bound))
    if not comparison.ok:
        raise Wrong(
            f"{what}{list(comparison.index)} is {comparison.actual:.7g}, expected "
            f"{comparison.expected:.7g} ({comparison.failures} of {comparison.size} elements "
            f"are wrong)\n{hint}"
        )


def require_at_most(count: int, limit: int, what: str, hint: str) -> str:
    found = f"{what}: {count:,}, where the limit is {limit:,}"
    if count > limit:
        raise Wrong(f"{found}\n{hint}")
    return found


# The oracle.


def attend_in_python(student: Student, *operands: Array, **options: Any) -> tuple[Any, Reply]:
    """The `Attend` of a function that takes the oracle's own arguments."""
    reply = student.call("attention", *operands, **options)
    return reply.returned, reply


@lru_cache(16)  # a class shares its cases, and their expected answers
def _cases(
    contract: Contract, seed: int, most_scores: int, families: tuple[str, ...]
) -> list[Case]:
    """The oracle's probes, smallest first. Those about conventions or strides are left out."""
    cases = [
        recipe.case(contract, seed)
        for recipe in recipes(contract, seed)
        if recipe.batch * recipe.heads[0] * max(recipe.queries, 4) * recipe.keys <= most_scores
        and recipe.name.startswith(families or "")
        and recipe.convention is None
        and recipe.strides == "contiguous"
    ]
    return sorted(cases, key=lambda case: case.cost)


def require_oracle(
    student: Student,
    attend: Attend,
    contract: Contract,
    seed: int,
    most_scores: int,
    families: tuple[str, ...] = (),
) -> str:
    """The oracle passes it, on the probes up to a size whose names start with any `families`."""
    cases = _cases(contract, seed, most_scores, families)
    subject = Subject(lambda *args, **options: attend(student, *args, **options)[0])
    return require_passing(subject, cases, contract)


def require_passing(subject: Subject, cases: list[Case], contract: Contract) -> str:
    report = examine(subject, cases, contract.limits, strict=True)
    if report.ok:
        return f"passed {report.probes} probes"
    failed = {name for finding in report.failures for name in finding.probes}
    lines = [f"it fails {len(failed)} of {report.probes} probes"]
    lines += [_NOT_FOR_STUDENTS.sub("", str(each)) for each in report.failures[:FINDINGS_SHOWN]]
    raise Wrong("\n".join(lines))


def require_no_lowest_score(student: Student, attend: Attend, **options: Any) -> None:
    """No finite number stands in for -inf, as the first max or as the mask.

    The oracle lets -1e30 pass, but the lesson is about -inf. A query that sees one key gets that
    key's value whatever the score is. Under a causal mask, a second key is hidden from it.
    """
    keys = 2 if options.get("causal") else 1
    q, k = np.full((2, 1, 1, keys, 2), 1e17, F32)
    v = np.arange(1, 2 * keys + 1, dtype=F32).reshape(k.shape)
    k[0, 0, 0] *= -1
    out = as_array(attend(student, q, k, v, **options)[0], "the result", q.shape)
    hint = (
        "query 0 sees only key 0, with a score of -1.4e34. Start the max at -inf, and hide a key "
        "with -inf: a real score can be lower than any other number"
    )
    require_close(out[0, 0, 0], v[0, 0, 0], "the first row of the result", hint, 1e-5)


def counts_of(student: Student, attend: Attend, case: Case, **how: Any) -> dict[str, Any]:
    """The work of one call. It counts only if the result is right."""
    returned, reply = attend(student, case.q, case.k, case.v, **case.options, **how)
    trial = Subject(lambda *args, **options: returned).try_on(case)
    if trial.fault:
        raise Wrong(
            f"work is counted only for a right result, and with {case.problem.queries} queries "
            f"and {case.problem.keys} keys, {trial.detail}"
        )
    return reply.counts


@lru_cache(8)
def long_row(contract: Contract, seed: int, keys: int = LONG_ROW) -> Case:
    """So many keys that only an online softmax can take them in little memory."""
    recipe = Recipe("long-row", 4, keys + 1, (edges, spread(0.5)), heads=(1, 1, 1), dim=2)
    return recipe.case(contract, seed)


def require_little_memory(student: Student, attend: Attend, case: Case, **how: Any) -> str:
    peak = counts_of(student, attend, case, traced=True, **how)["peak_bytes"]
    scores = 4 * case.problem.queries * case.problem.keys
    hint = (
        f"with k={brief(case.k)}, the whole score matrix takes {scores:,} bytes, and one row of it "
        "is already too much.\nKeep to a tile of keys: no scores, mask, index or copy of K for all"
    )
    return require_at_most(peak, MOST_BYTES, "peak bytes allocated", hint)


def require_one_pass(student: Student, dtype: DType, seed: int, **options: Any) -> None:
    """No key is read both in the first half of a call of `attention` and in the second.

    A key is given a huge score for one half, and has been read then if the result changes.
    Whichever of two passes is the longer, a key near one end of the row or the other shows it.
    """
    k, v = np.random.default_rng(seed).random((2, 1, 1, WATCHED_KEYS, 2), F32).astype(dtype)
    q, huge = np.full((1, 1, 4, 2), 4, dtype), np.full(2, 400, dtype)

    def run(keys: Array, change: Change) -> Reply:
        return student.call("attention", q, keys, v, change=change, **options)

    plain = run(k, Change(0, huge, after_lines=-1))
    halfway = plain.counts["lines"] // 2
    for key in WATCHED_KEYS // 8, WATCHED_KEYS * 7 // 8:
        huge_at_first = k.copy()
        huge_at_first[0, 0, key] = huge
        halves = (
            run(huge_at_first, Change(key, k[0, 0, key], halfway)),
            run(k, Change(key, huge, halfway)),
        )
        if not any(np.array_equal(half.returned, plain.returned) for half in halves):
            raise Wrong(
                f"it makes more than one pass over the keys: key {key:,} of {WATCHED_KEYS:,} is "
                "read in both halves of the call\nThe online softmax needs no pass to find the "
                "max first. Read each tile once, for all 4 queries together, and rescale the sums "
                "when it raises the max"
            )
