"""The rubric of `interpreter_ops`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from attnladder.program import parse
from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32, F64, Array
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.shared import graph
from attnladder.reference.ir.modules.reader import examples
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.testing import assert_attention_close
from attnladder.tutorials.grader import judging
from attnladder.tutorials.grader.rubric import Assignment, Part
from attnladder.tutorials.grader.student import Reply, Student, Wrong, brief

RELATIVE = 5e-5  # of the sum of the terms' sizes: far above f32's errors, and below f16's
_IN_F32 = "NumPy keeps a narrow type, so widen the operands to float32 first"


def _broadcast(x: Array, axis: int, out_lens: list[int]) -> Array:
    new_axes = [*range(axis), *range(axis + x.ndim, len(out_lens))]
    return np.broadcast_to(np.expand_dims(x, new_axes), out_lens)


# What each op gives on float64 operands.
_EXACT: dict[str, Callable[..., Any]] = {
    "transpose": np.transpose,
    "broadcast": _broadcast,
    "where": np.where,
    "reduce_max": lambda x, axes: x.max(tuple(axes), keepdims=True),
    "reduce_sum": lambda x, axes: x.sum(tuple(axes), keepdims=True),
    "dot": np.matmul,
    "softmax": lambda x, axis: np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True)),
}
# The ops of the program, and the attributes that follow their operands.
_ATTRIBUTES: dict[str, Callable[[Op], list[Any]]] = {
    "transpose": lambda op: [op.integers("permutation")],
    "broadcast": lambda op: [op.integer("axis"), op.integers("out_lens")],
    "where": lambda op: [],
    "reduce_max": lambda op: [graph.axes(op)],
    "reduce_sum": lambda op: [graph.axes(op)],
    "dot": lambda op: [],
}


def _require(student: Student, name: str, *args: Any, hint: str, traced: bool = False) -> Reply:
    wide = [arg.astype(F64) if isinstance(arg, np.ndarray) else arg for arg in args]
    exact = _EXACT[name](*wide)
    bound: Array | float = 0.0
    if name in ("reduce_sum", "dot"):
        sizes = [np.abs(arg) if isinstance(arg, np.ndarray) else arg for arg in wide]
        bound = RELATIVE * _EXACT[name](*sizes)
    elif name == "softmax":
        # An answer that goes by way of the row's lse rounds that to f32.
        largest = np.abs(wide[0][np.isfinite(wide[0])]).max()
        bound = max(RELATIVE, np.finfo(F32).eps * largest) * exact + 1e-12
    reply = student.call(name, *args, traced=traced)
    hint = f"in {name}({', '.join(map(brief, args))}): {hint}"
    judging.require_close(reply.returned, exact, "result", hint, bound)
    return reply


def views(student: Student, seed: int) -> str:
    normal = np.random.default_rng(seed).standard_normal
    for shape, permutation in (
        ((2, 3), [1, 0]),
        ((3, 3, 3), [1, 2, 0]),
        ((2, 3, 4, 5), [3, 0, 2, 1]),
    ):
        hint = "axis n of the result is axis permutation[n] of x"
        _require(student, "transpose", normal(shape, F32), permutation, hint=hint)
    for own, axis, out_lens in (
        *(((3,), axis, [3, 3]) for axis in (1, 0)),
        ((3, 4), 1, [2, 3, 4, 5]),
        ((2, 1, 4), 0, [2, 3, 4, 4]),
    ):
        hint = "the first axis of x lands at `axis`, where NumPy alone would line up the last"
        _require(student, "broadcast", normal(own, F32), axis, out_lens, hint=hint)
    return "both are right"


def no_copies(student: Student, seed: int) -> str:
    x, hint = np.random.default_rng(seed).standard_normal((256, 512), F32), "a view copies nothing"
    replies = (
        _require(student, "transpose", x, [1, 0], hint=hint, traced=True),
        _require(student, "broadcast", x[0], 2, [2, 256, 512], hint=hint, traced=True),
    )
    peak = max(reply.counts["peak_bytes"] for reply in replies)
    hint = "transpose and broadcast must return views; a mask would cost a whole score matrix"
    return judging.require_at_most(peak, x.nbytes // 4, "peak bytes allocated", hint)


def select(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, 6, 9), F32)
    bits, any_bytes = rng.integers(0, 2, a.shape, np.int8), rng.integers(-2, 3, a.shape, np.int8)
    _require(student, "where", bits, a, b, hint="a condition of 1 picks a, and 0 picks b")
    _require(student, "where", any_bytes, a, b, hint="any condition but 0 picks a")
    hint = "a mask fills with -inf, and 0 * -inf is NaN: choose, do not multiply"
    _require(student, "where", bits, np.full_like(a, -np.inf), b, hint=hint)
    return "right, with -inf too"


def reductions(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((3, 3, 4, 5), F32) + 9
    for axes in [3], [0], [1, 3]:
        for name in "reduce_max", "reduce_sum":
            _require(student, name, x, axes, hint="every one of `axes` is reduced, and stays")
    _require(student, "reduce_max", -x, [3], hint="all are negative, so a max cannot start at 0")
    for dtype in F16, BF16:
        _require(student, "reduce_sum", rng.random((1000, 9)).astype(dtype), [0], hint=_IN_F32)
    return "both are right"


def dot(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    for batch, dtype in ((), F32), ((2, 3), F32), ((2,), F16), ((2,), BF16), ((), E4M3FN):
        a, b = (rng.standard_normal((*batch, *shape)).astype(dtype) for shape in [(5, 40), (40, 7)])
        hint = "each leading index has a product of its own" if dtype == F32 else _IN_F32
        _require(student, "dot", a, b, hint=hint)
    return "right in 4 formats"


def softmax(student: Student, seed: int) -> str:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((6, 6, 6), F32)
    for axis in 2, 0:
        _require(student, "softmax", x, axis, hint="the weights add up to 1 along `axis`")
    hint = "exp overflows above 88, and is 0 below -104: take off each row's own max"
    for size in 150, 2e4:  # no wider float can take the exp of the second
        apart = x + np.linspace(-size, size, 6, dtype=F32)[:, None]
        _require(student, "softmax", apart, 2, hint=hint)
    _require(student, "softmax", np.where(np.tri(6), x, -np.inf), 2, hint="-inf gets no weight")
    _require(student, "softmax", x.astype(F16), 2, hint=_IN_F32)
    return "right, on large scores too"


def program(student: Student, seed: int) -> str:
    """The real interpreter runs a real module, with the student's ops in its table."""

    def evaluate(interpreter: Interpreter, op: Op, *operands: Array) -> Any:
        name = op.name.removeprefix("migraphx.")
        hint = f"it makes {op.result.name} of prefix_cache.mlir"
        return _require(student, name, *operands, *_ATTRIBUTES[name](op), hint=hint).returned

    names = [f"migraphx.{name}" for name in _ATTRIBUTES]
    ops = OPS | {name: replace(OPS[name], evaluate=evaluate) for name in names}
    module = parse(examples()["prefix_cache"])
    q, k, v, past_len = module.random_inputs(seed)
    (out,) = Interpreter(ops).run(module.function, [q, k, v, past_len])
    try:
        assert_attention_close(
            out, q, k, v, causal=True, past_len=past_len, precision="onnxruntime"
        )
    except AssertionError as error:
        raise Wrong(f"each op is near enough, but the program's result is not: {error}") from None
    return "with your ops, prefix_cache.mlir computes attention"


ASSIGNMENT = Assignment(
    "interpreter_ops.py",
    (
        *(Part(views, 2), Part(no_copies, 1), Part(select, 1), Part(reductions, 2)),
        *(Part(dot, 1), Part(softmax, 2), Part(program, 1)),
    ),
)
