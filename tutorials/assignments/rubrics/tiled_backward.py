"""The rubric of `tiled_backward`."""

from functools import lru_cache
from typing import Any

import numpy as np

from attnladder.reference.core.formats import F32, F64, Array
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.contract import Contract, declare
from attnladder.reference.oracle.trial import Subject
from attnladder.tutorials.assignments.rubrics import tiling
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Student, Wrong

ONE_HEAD = {"max_batch": 1, "max_heads": 1}
UNMASKED = declare("f32", limits=ONE_HEAD)
CAUSAL = declare("f32", limits=ONE_HEAD | {"always": "causal"})
MOST_SCORES = 14_000
GRADIENTS = "grad_q", "grad_k", "grad_v"
_random_case = lru_cache(16)(tiling.random_case)


def _one_head(case: Case) -> list[Any]:
    masking = case.options.get("causal", False), case.options.get("past_len", 0)
    return [*(operand[0, 0] for operand in case.operands.values()), *masking]


def _batched(returned: Any) -> list[Array]:
    gradients = judging.as_tuple(returned, *GRADIENTS)
    for name, gradient in zip(GRADIENTS, gradients, strict=True):
        judging.as_array(gradient, name, getattr(gradient, "shape", ()))
    return [gradient[None, None] for gradient in gradients]


def _require_oracle(student: Student, contract: Contract, seed: int, *families: str) -> str:
    def backward(*operands: Array, **options: Any) -> list[Array]:
        return _batched(student.call("backward", *(x[0, 0] for x in operands), **options).returned)

    cases = tiling.backward_cases(contract, seed, MOST_SCORES, *families)
    return judging.require_passing(Subject(backward), cases, contract)


def softmax(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    for shape in (3, 5), (4, 4), (2, 2048):
        probs = rng.dirichlet(np.full(shape[1], 0.5), shape[0]).astype(F32)
        grad_probs = rng.standard_normal(shape, F32)
        reply = student.call("softmax_backward", probs, grad_probs, traced=True)
        terms = probs.astype(F64) * grad_probs
        expected = terms - probs * terms.sum(1, keepdims=True)
        bound = 1e-5 * (np.abs(terms) + probs * np.abs(terms).sum(1, keepdims=True)) + 1e-30
        hint = "To raise a score raises its own probability, and lowers all the others of its row"
        judging.require_close(reply.returned, expected, "the result", hint, bound)
    hint = "A row's Jacobian is N x N, but its product with grad_probs needs only one sum"
    return judging.require_at_most(reply.counts["peak_bytes"], 1 << 20, "peak bytes", hint)


def unmasked(student: Student, seed: int) -> str:
    return _require_oracle(student, UNMASKED, seed)


def causal(student: Student, seed: int) -> str:
    found = _require_oracle(student, CAUSAL, seed, "causal", "logits", "ragged", "mixture")
    for past_len in -270, 0, 131, 255:  # the mask's edge then crosses tiles of every allowed size
        case = _random_case(seed, (1, 1, 530, 8), (1, 1, 601, 8), causal=True, past_len=past_len)
        returned = student.call("backward", *_one_head(case)).returned
        tiling.require_right(case, _batched(returned), f"past_len is {past_len}")
    return found


def block(student: Student, seed: int) -> str:
    """As in ring attention, `out` and `lse` are those of more keys than it is given."""
    case = _random_case(seed, (1, 1, 40, 16), (1, 1, 150, 16))
    grad_out, q, k, v, out, lse, *_ = _one_head(case)
    shares = []
    for keys in slice(0, 60), slice(60, None):
        reply = student.call("backward", grad_out, q, k[keys], v[keys], out, lse)
        shares.append(_batched(reply.returned))
        for name, share, operand in zip(GRADIENTS, shares[-1], (q, k[keys], v[keys]), strict=True):
            judging.as_array(share[0, 0], name, operand.shape)
    dq, dk, dv = zip(*shares, strict=True)
    joined = sum(dq), np.concatenate(dk, 2), np.concatenate(dv, 2)
    trial = Subject(lambda *args, **options: joined).try_on(case)
    if trial.fault:
        raise Wrong(
            f"with the keys given in two blocks, {trial.detail}\n"
            "Take the probabilities from lse, and delta from out: a block cannot find either again"
        )
    return "the shares of two blocks of keys add up"


def memory(student: Student, seed: int) -> str:
    for queries, keys in (96, 32768), (32768, 96):
        shapes = (1, 1, queries, 2), (1, 1, keys, 2)
        case = _random_case(seed, *shapes, causal=True, past_len=keys - 96)
        reply = student.call("backward", *_one_head(case), traced=True)
        tiling.require_right(case, _batched(reply.returned))
        found = tiling.require_small_peak("backward", reply.counts, case.q, case.k)
    return found


def traffic(student: Student, seed: int) -> str:
    shape = 1, 1, 1024, 8

    def reads_when(causal: bool) -> int:
        case = _random_case(seed, shape, shape, causal=causal)
        slow = dict.fromkeys((1, 2, 3), shape[3])
        returned, reads = tiling.watched(student, "backward", _one_head(case), slow)
        tiling.require_right(case, _batched(returned))
        return reads

    return tiling.require_few_reads("backward", shape[2], reads_when)


ASSIGNMENT = Assignment(
    "tiled_backward.py",
    (
        *(Part(softmax, 1), Part(unmasked, 2), Part(causal, 2)),
        *(Part(block, 1), Part(memory, 2), Part(traffic, 2)),
    ),
)
