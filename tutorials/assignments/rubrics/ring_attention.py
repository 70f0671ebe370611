"""The rubric of `ring_attention`. One start of the ranks serves all the parts that need them."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from attnladder.reference.core.formats import F32, Array
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.trial import Subject
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.child.drivers.ring import launcher
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Student, Unavailable, Wrong

MOST_RANKS = 4
SLACK = 1.15  # over a fair share of the scores, and over the bytes that must be sent


class Call(NamedTuple):
    ranks: int
    causal: bool
    each: int = 96  # the tokens of a rank
    batch: int = 1
    heads: int = 2
    dim: int = 64
    sharpness: float = 2

    @property
    def block_bytes(self) -> int:
        return 2 * self.batch * self.heads * self.each * self.dim * 4


THREE, FOUR, UNMASKED = Call(3, True), Call(4, True), Call(4, False)
CALLS = (
    *(Call(1, True, 6), Call(2, False, 4), Call(2, True, 2, batch=2, heads=3, dim=5)),
    *(Call(3, True, 10, sharpness=80), THREE, FOUR, UNMASKED),
)
_outcomes: WeakKeyDictionary[Student, dict[Call, list[Any]] | str] = WeakKeyDictionary()


def _shares(student: Student, ranks: int, tokens: int) -> list[Array]:
    shares = []
    for rank in range(ranks):
        share = np.asarray(student.call("positions", rank, ranks, tokens).returned)
        if share.dtype.kind not in "iu" or share.shape != (tokens // ranks,):
            raise Wrong(f"positions({rank}, {ranks}, {tokens}) must be {tokens // ranks} integers")
        shares.append(share.astype(int))
    for missed in np.setdiff1d(np.arange(tokens), shares):
        raise Wrong(f"with {ranks} ranks and {tokens} tokens, no rank holds position {missed}")
    return shares


def _run(student: Student, seed: int) -> dict[Call, list[Any]]:
    """What each rank did in each call, if all their results are right."""
    if launcher() is None:
        raise Unavailable("a ring needs mpi4py and mpich: pip install 'attnladder[mpi]'")
    rng, cases = np.random.default_rng(seed), []
    jobs: list[list[dict[str, Any]]] = [[] for _ in range(MOST_RANKS)]
    for call in CALLS:
        tokens = call.ranks * call.each
        q, k, v = rng.standard_normal((3, call.batch, call.heads, tokens, call.dim), F32)
        case = Case("ring", call.sharpness * q, k, v, {"causal": call.causal})
        shares = _shares(student, call.ranks, tokens)
        cases.append((case, shares))
        for rank, job in enumerate(jobs):
            own = [x[:, :, shares[rank]] for x in (case.q, k, v) if rank < call.ranks]
            job.append({"operands": own, "causal": call.causal})
    results = student.drive("ring.run_ranks", "ring_attention", jobs=jobs)

    by_call = {}
    for index, (call, (case, shares)) in enumerate(zip(CALLS, cases, strict=True)):
        by_call[call] = [results[rank][index] for rank in range(call.ranks)]
        _require_right(call, case, shares, [result["out"] for result in by_call[call]])
    return by_call


def _require_right(call: Call, case: Case, shares: list[Array], outs: list[Any]) -> None:
    whole = np.empty(case.q.shape)
    for rank, (share, out) in enumerate(zip(shares, outs, strict=True)):
        whole[:, :, share] = judging.as_array(
            out, f"rank {rank}'s result", whole[:, :, share].shape
        )
    trial = Subject(lambda *args, **options: whole).try_on(case)
    if trial.fault:
        raise Wrong(
            f"with {call.ranks} ranks of {call.each} tokens and causal={call.causal}, "
            f"{trial.detail}\nThe indices there are [batch, head, position, channel]"
        )


def _results(student: Student, seed: int) -> dict[Call, list[Any]]:
    if student not in _outcomes:
        try:
            _outcomes[student] = _run(student, seed)
        except Wrong as wrong:
            _outcomes[student] = str(wrong)
    if isinstance(outcome := _outcomes[student], str):
        raise Wrong(outcome)
    return outcome


def shares(student: Student, seed: int) -> str:
    for ranks, each in (
        (2, 64),
        (3, 100),
        (8, 2 * int(np.random.default_rng(seed).integers(50, 99))),
    ):
        scores = [int((share + 1).sum()) for share in _shares(student, ranks, ranks * each)]
        hint = (
            "Under a causal mask, the token at position p has p + 1 scores. Give every rank both "
            "early tokens and late ones"
        )
        what = f"scores of the busiest of {ranks} ranks"
        found = judging.require_at_most(max(scores), int(SLACK * np.mean(scores)), what, hint)
    return found


def result(student: Student, seed: int) -> str:
    return f"right in {len(_results(student, seed))} calls, on 1 to {MOST_RANKS} processes"


def traffic(student: Student, seed: int) -> str:
    results = _results(student, seed)
    for call in FOUR, UNMASKED:
        for rank, did in enumerate(results[call]):
            for far in set(did["sent_to"]) - {(rank - 1) % call.ranks, (rank + 1) % call.ranks}:
                raise Wrong(f"rank {rank} sends to rank {far}, which is not its neighbour")
            hint = f"A block of K and V is {call.block_bytes:,}. Pass on 3 of them, in float32"
            limit = int(SLACK * (call.ranks - 1) * call.block_bytes)
            found = judging.require_at_most(
                did["bytes_sent"], limit, "bytes that a rank sends", hint
            )
    three, four = (max(did["bytes_held"] for did in results[call]) for call in (THREE, FOUR))
    hint = f"With 3 ranks of that size it holds {three:,}. Keep no block once it is passed on"
    # A right answer may hold one more partial result, which is half a block, in its middle steps.
    limit = three + FOUR.block_bytes * 3 // 4
    judging.require_at_most(four, limit, "bytes that one of 4 holds", hint)
    return found


def balance(student: Student, seed: int) -> str:
    scores = [did["scores"] for did in _results(student, seed)[FOUR]]
    tokens = FOUR.ranks * FOUR.each
    needed = FOUR.heads * tokens * (tokens + 1) // 2
    if sum(scores) < needed:
        raise Wrong(
            f"the result needs {needed:,} scores, and only {sum(scores):,} were made by the "
            "`attention` that it is given, which is where they are counted"
        )
    hint = (
        f"The ranks compute {scores}. Each must have a fair share, and skip what is hidden: "
        "`causal` and slices save work, but a `mask` saves none"
    )
    limit = int(SLACK * needed / FOUR.ranks)
    return judging.require_at_most(max(scores), limit, "scores of the busiest rank", hint)


def overlap(student: Student, seed: int) -> str:
    """A message is hidden if half of a causal step's scores, in proportion, are made meanwhile."""
    results = _results(student, seed)
    scores_a_byte = FOUR.heads * FOUR.each**2 / 4 / FOUR.block_bytes
    for did in *results[FOUR], *results[UNMASKED]:
        sizes, meanwhile = np.reshape(did["transfers"], (-1, 2)).T
        exposed = int(sizes[meanwhile < scores_a_byte * sizes].sum())
        hint = "Begin the send and the receive, call `attention`, and only then wait for them"
        what = "bytes that travel while a rank computes little or nothing"
        found = judging.require_at_most(exposed, int(sizes.sum()) // 10, what, hint)
    return found


def model(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    for ranks, block, latency, hint in (
        (1, 4096, 1e-5, "One rank sends nothing, and computes half of the scores"),
        (8, 1 << 17, 1e-5, "Here computing takes the longer, and hides the sending"),
        (8, 256, 0, "Here sending takes the longer. The last step sends nothing"),
        (5, 16, 1e-3, "Here the latency of each message counts most"),
    ):
        dim = int(rng.choice([64, 128]))
        flops, speed = map(float, rng.uniform(1, 3, 2) * (1e14, 2e10))
        computing, sending = 2 * dim * block**2 / flops, latency + 8 * block * dim / speed
        expected = np.array([computing + (ranks - 1) * max(computing, sending)])
        seconds = student.call("ring_seconds", ranks * block, ranks, dim, flops, speed, latency)
        if np.shape(seconds.returned) or np.asarray(seconds.returned).dtype.kind != "f":
            raise Wrong("ring_seconds must return one number")
        found = np.array([seconds.returned])
        judging.require_close(found, expected, "the time", hint, 0.01 * expected)
    return "right in all four regimes"


ASSIGNMENT = Assignment(
    "ring_attention.py",
    (
        *(Part(shares, 1), Part(result, 3), Part(traffic, 2)),
        *(Part(balance, 2), Part(overlap, 1), Part(model, 1)),
    ),
)
