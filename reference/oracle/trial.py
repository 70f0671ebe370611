"""Calling a kernel on one case, and judging what comes back.

It judges element by element, which the probes' inputs make enough. A case on which that decides
nothing is marked `blind`. The stronger test of whole rows, for any inputs, is in verdict.py.
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from attnladder.reference.core.formats import BF16, F64, FORMATS, FP8, Array, short_name
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.compare import compare
from attnladder.reference.oracle.packing import lengths_of, unpack
from attnladder.reference.oracle.strides import lay_out
from attnladder.reference.oracle.verdict import GROSS_ERROR

Kernel = Callable[..., Any]
MOST_ALONE = 3  # a probe of invariance runs so many of its first sequences alone, and its last


class Fault(StrEnum):
    CRASHES = "crashes"
    HANGS = "hangs"
    RAISES = "raises"
    MALFORMED = "malformed_result"
    MODIFIES = "modifies_input"
    VARIES = "depends_on_batch"
    OUT = "out"
    LSE = "lse"
    DQ = "dq"
    DK = "dk"
    DV = "dv"
    DRIFT = "drift"


@dataclass(frozen=True, eq=False)
class Trial:
    """What a kernel did with a case."""

    case: Case
    fault: Fault | None = None
    detail: str = ""
    ratio: float = 0.0  # the worst error as a share of its bound
    results: dict[str, Array] = field(default_factory=dict)  # by the names in `result_names`
    conventions: frozenset[str] = frozenset()  # in which it differs from `attention`
    blind: bool = False  # the bounds are so wide that 0.5 * the right answer would pass too

    @property
    def worst(self) -> str:
        """The name of the result that failed, or else of the first."""
        return (
            self.fault.value
            if self.fault and self.fault in self.results
            else next(iter(self.results))
        )

    def wrong(self, name: str | None = None) -> Array:
        """Which elements of a result, by default of the one that failed, are out of bounds."""
        name = name or self.worst
        actual, (exact, bound) = self.results[name], self.case.answers[name]
        with np.errstate(invalid="ignore"):
            return np.asarray(~(np.abs(actual - exact) <= bound) & (actual != exact))


def result_names(case: Case) -> tuple[str, ...]:
    """What the call returns, in order."""
    if case.grad_out is not None:
        return "dq", "dk", "dv"
    return ("out", "lse") if case.options.get("return_lse") else ("out",)


class Runner(Protocol):
    """A `Subject`, or something that runs one elsewhere."""

    def try_on(self, case: Case) -> Trial: ...


@dataclass(frozen=True)
class Subject:
    """A forward or a backward pass, and how arrays get to it and back."""

    kernel: Kernel
    from_numpy: Callable[[Array], Any] = np.asarray
    to_numpy: Callable[[Any], Array] = np.asarray
    bshd: bool = False  # the kernel takes (B, M, H, D), so the memory is laid out in that order

    def try_on(self, case: Case) -> Trial:
        first = case.earlier or case
        buffers = {name: self._buffer(case, name, array) for name, array in first.call[0].items()}
        if case.latent:
            buffers["v"] = buffers["k"][..., : case.shape.v_dim]
        trial, returned = self._call(first, buffers)
        if case.invariant and not trial.fault:
            return self._each_alone(trial)
        if case.earlier is None or trial.fault:
            return trial
        for name, buffer in buffers.items():
            buffer[...] = case.call[0][name]
        before = self.to_numpy(returned).tobytes()
        trial, _ = self._call(case, buffers)
        if not trial.fault and self.to_numpy(returned).tobytes() != before:
            return replace(trial, conventions=trial.conventions | {"output_reused"})
        return trial

    def _each_alone(self, together: Trial) -> Trial:
        """Compare the bits of some sequences with those that they get in a batch of their own."""
        case = together.case
        for batch in dict.fromkeys([*range(case.shape.batch)[:MOST_ALONE], case.shape.batch - 1]):
            alone = self.try_on(replace(case.select(batches=[batch]), invariant=False))
            if alone.fault:
                return alone
            for name, own in alone.results.items():
                among = together.results[name][batch]
                if (differs := own[0] != among).any():
                    place = tuple(np.argwhere(differs)[0].tolist())
                    detail = (
                        f"{name}{[batch, *place]} is {among[place]:.9g}, but {own[0][place]:.9g} "
                        "when that sequence is alone; both are within the bound"
                    )
                    return Trial(case, Fault.VARIES, detail)
        return together

    def _buffer(self, case: Case, name: str, operand: Array) -> Array:
        layout = case.layouts.get(name, "contiguous")
        if self.bshd and operand.ndim == 4 and not case.packed:
            return lay_out(operand.swapaxes(1, 2), layout).swapaxes(1, 2)
        return lay_out(operand, layout)

    def _call(self, case: Case, buffers: dict[str, Array]) -> tuple[Trial, Any]:
        (positional, options), layouts, names = case.call, case.layouts, result_names(case)
        arrays = positional | {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
        operands = {name: self.from_numpy(buffer) for name, buffer in buffers.items()}
        given = {
            name: self.from_numpy(lay_out(array, layouts.get(name, "contiguous")))
            for name, array in arrays.items()
            if name not in operands
        }
        try:
            with np.errstate(all="ignore"):  # the probes overflow on purpose
                returned = self.kernel(*operands.values(), **{**options, **given})
                values = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
                results = [self.to_numpy(value) for value in values[: len(names)]]
                after = {name: self.to_numpy(x) for name, x in (operands | given).items()}
        except (Exception, SystemExit) as error:
            # Whatever the kernel raises is a finding. An exit with 0 would look like a pass.
            return Trial(case, Fault.RAISES, _describe(error)), None

        if len(values) != len(names) or any(value is None for value in values):
            found = ", ".join(type(value).__name__ for value in values)
            detail = f"it returns ({found}), where ({', '.join(names)}) was asked for"
            return Trial(case, Fault.MALFORMED, detail), None
        for name, array in after.items():
            if array.tobytes() != arrays[name].tobytes():
                return Trial(case, Fault.MODIFIES, f"{name} is not the same after the call"), None
        returned_by_name = dict(zip(names, results, strict=True))
        if not case.packed:
            return judge(case, returned_by_name), values[0]
        return _judge_packed(case, returned_by_name), values[0]


def _judge_packed(case: Case, results: dict[str, Array]) -> Trial:
    operands = case.call[0]
    tokens, heads, _ = operands["q"].shape
    shapes = {"out": (tokens, heads, case.shape.v_dim), "lse": (heads, tokens)}
    shapes |= {f"d{name}": operands[name].shape for name in "qkv"}
    for name, array in results.items():
        if array.shape != shapes[name] or array.dtype not in FORMATS:
            detail = f"{name} is {array.dtype} {array.shape}, expected floats of {shapes[name]}"
            return Trial(case, Fault.MALFORMED, detail)
    padded, is_clean = unpacked(case, results)
    trial = judge(case, padded)
    if is_clean:
        return trial
    return replace(trial, conventions=trial.conventions | {"rows_after_last_sequence"})


def unpacked(case: Case, results: dict[str, Array]) -> tuple[dict[str, Array], bool]:
    """A packed call's results as a padded batch's, and whether the spare rows are empty."""
    padded, is_clean = {}, True
    for name, array in results.items():
        longest = case.answers[name].exact.shape[2]
        padded[name], is_empty = unpack(name, array, lengths_of(name, case.options), longest)
        is_clean &= is_empty
    return padded, is_clean


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {text} ({Path(frame.filename).name}:{frame.lineno})"


def judge(case: Case, results: dict[str, Array]) -> Trial:
    """The trial in which a kernel returned these results for this case."""
    if case.grad_out is None:
        return _judge_forward(case, results)
    return _judge_backward(case, results)


def _judge_backward(case: Case, results: dict[str, Array]) -> Trial:
    if detail := _malformation(case, results):
        return Trial(case, Fault.MALFORMED, detail)
    with np.errstate(invalid="ignore"):
        results = {name: array.astype(F64) for name, array in results.items()}
    answers = case.answers
    if not case.judges_empty_rows:  # whatever such a row holds reaches its batch's dk and dv
        results["dq"][case.empty_rows] = 0
        spoilt = case.empty_rows.any((1, 2))
        for name in "dk", "dv":
            results[name][spoilt] = answers[name].exact[spoilt]

    is_zero = not any(exact.any() for exact, _ in answers.values())
    decides = any((GROSS_ERROR * np.abs(exact) > bound).any() for exact, bound in answers.values())
    trial = Trial(case, results=results, blind=not (is_zero or decides))
    comparisons = {name: compare(results[name], *answers[name]) for name in results}
    name = max(comparisons, key=lambda name: comparisons[name].ratio)
    trial = replace(trial, ratio=comparisons[name].ratio)
    if comparisons[name].ok:
        return trial
    return replace(trial, fault=Fault(name), detail=comparisons[name].explain(name))


def _judge_forward(case: Case, results: dict[str, Array]) -> Trial:
    if case.q.dtype in FP8 and case.precision.output is None and results["out"].dtype == BF16:
        case = replace(case, precision=replace(case.precision, output=BF16))  # as usual as f16
    if detail := _malformation(case, results):
        return Trial(case, Fault.MALFORMED, detail)

    expected, empty = case.expected, case.empty_rows
    bounds = {"out": expected.out_bound}
    if "lse" in results:
        bounds["lse"] = expected.stored_lse_bound(results["lse"].dtype)
    with np.errstate(invalid="ignore"):
        results = {name: array.astype(F64) for name, array in results.items()}

    conventions = set()
    if empty.any():
        out, lse = results["out"], results.get("lse")
        if not case.judges_empty_rows:
            out[empty] = 0
        elif out[empty].any() and _averages_v(case, out):
            out[empty] = 0
            conventions.add("empty_row_averages_v")
        if lse is not None:
            right = compare(lse[empty], expected.lse[empty], bounds["lse"][empty]).ok
            if case.judges_empty_rows and not right:
                conventions.add("empty_row_lse")
            lse[empty] = expected.lse[empty]

    trial = Trial(case, results=results, conventions=frozenset(conventions), blind=_is_blind(case))
    for name, actual in results.items():
        comparison = compare(actual, getattr(expected, name), bounds[name])
        trial = replace(trial, ratio=max(trial.ratio, comparison.ratio))
        if not comparison.ok:
            return replace(trial, fault=Fault(name), detail=comparison.explain(name))
    if case.statistical:
        for drift in drifts(case, results["out"]):
            if abs(drift.value) > drift.limit:
                ratio = abs(drift.value) / drift.limit
                return replace(trial, fault=Fault.DRIFT, detail=str(drift), ratio=ratio)
    return trial


def _is_blind(case: Case) -> bool:
    size, output = np.abs(case.expected.out), case.precision.resolve(case.problem).output
    should_be_zero = (size < 8 * FORMATS[output].underflow).all()
    return not (should_be_zero or (GROSS_ERROR * size > case.expected.out_bound).any())


def _malformation(case: Case, results: dict[str, Array]) -> str | None:
    for name, array in results.items():
        shape = case.answers[name].exact.shape
        if array.dtype not in FORMATS:
            return f"{name} has dtype {array.dtype}, which is not a floating-point format"
        if array.shape != shape:
            swapped = array.shape == (shape[0], shape[2], shape[1], *shape[3:])
            hint = ": the heads come before the queries" if swapped else ""
            return f"{name} has shape {array.shape}, expected {shape}{hint}"
    if case.grad_out is None:
        formats = {"out": case.precision.resolve(case.problem).output}
    else:
        formats = {f"d{operand}": case.gradient_dtype(operand) for operand in "qkv"}
    for name, declared in formats.items():
        actual = results[name].dtype
        if FORMATS[actual].roundoff > FORMATS[declared].roundoff:
            return (
                f"{name} has dtype {short_name(actual)}, expected {short_name(declared)}; "
                f"if that is meant, declare Precision(output={short_name(actual)!r})"
            )
    return None


def _averages_v(case: Case, out: Array) -> bool:
    """Whether each empty row is 0 or what a finite stand-in for -inf makes it: V's mean."""
    options = {name: case.options[name] for name in _ABOUT_V if name in case.options}
    means = [options]
    if "page_table" not in options:
        means.append({name: value for name, value in options.items() if name != "kv_len"})
    fits = np.asarray(~out.any(3))
    for options in means:
        flat = Case("", case.q[:, :, :1], case.k, case.v, {**options, "scale": 0.0}, case.precision)
        fits |= (np.abs(out - flat.expected.out) <= flat.expected.out_bound).all(3)
    return bool(fits[case.empty_rows].all())


_ABOUT_V = ("kv_len", "page_table", "v_descale")


@dataclass(frozen=True)
class Drift:
    """An error that all the weights share. It can be far smaller than any one weight's bound."""

    what: str
    value: float
    limit: float

    def __str__(self) -> str:
        return (
            f"each weight is within its bound, but together they show {self.what} by "
            f"{self.value:+.2g} of their size, and rounding explains {self.limit:.2g}"
        )


def drifts(case: Case, weights: Array) -> tuple[Drift, ...]:
    """The mean of the weights' relative errors, and their slope against the logits.

    Truncation lowers every weight a little, which moves the mean. A wrong scale makes each weight's
    error proportional to its logit, so the errors lie on a line, whose slope is fitted here.
    """
    exact = case.expected.out
    with np.errstate(all="ignore"):
        slack = np.where(exact > 0, case.expected.out_bound / exact, np.inf)
        usable = (slack <= 2 * slack.min()) & (exact > 0)  # the rest are near underflow
        logs = np.log(exact, where=usable, out=np.zeros_like(exact))
        logits = (logs - logs.sum(3, keepdims=True) / usable.sum(3, keepdims=True))[usable]
    if not logits.any():
        return ()
    errors, typical = weights[usable] / exact[usable] - 1, float(slack[usable].mean())
    precision = case.precision.resolve(case.problem)
    stages = precision.query, precision.key, precision.logits, precision.softmax
    # The scale is itself rounded a few times, which is a slope that a right kernel has too.
    factor_error = 8 * max(FORMATS[stage].roundoff for stage in stages if stage is not None)
    # Rounding to nearest has a standard deviation near a fifth of the bound, and almost no mean.
    # So the limits are ten standard deviations of each estimate, and a tenth of the bound for that.
    mean_limit = typical * (0.1 + 2 / errors.size**0.5)
    length = float(np.linalg.norm(logits))
    return (
        Drift("a mean that is off", float(errors.mean()), mean_limit),
        Drift(
            "logits that are off",
            float(errors @ logits) / length**2,
            2 * typical / length + factor_error,
        ),
    )
