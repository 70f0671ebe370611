"""Finding the first pass in an IR dump after which a function's results change.

A pass may be undone by a later one, and a stream cannot go back, so this is a walk and no binary
search. Each function is held to the first form of it that can be run. A dispatch that the compiler
outlines is a function of its own, with its own random inputs.
"""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from attnladder.judging.dumps import Snapshot, functions
from attnladder.judging.yardstick import Finding, Yardstick
from attnladder.program import INTERPRETER, Program, parse
from attnladder.reference.core.errors import ArgumentError, AttnladderError
from attnladder.reference.core.formats import Array
from attnladder.reference.ir.errors import IRError
from attnladder.reference.ir.inputs import binding
from attnladder.reference.ir.modules.reader import MAX_CHARACTERS
from attnladder.reference.oracle.verdict import Verdict

ASYNC = "$async"  # IREE moves a function's body here, and leaves a stub under the old name
_NEEDS_MODULE = re.compile(r"\n[^\n]*(?:@|dense_resource)|[#!]\w++(?![.<])")


@dataclass(frozen=True)
class Pass:
    number: int
    name: str
    line: int  # of its banner in the dump


@dataclass
class Gap:
    """A run of passes after which one function could not be checked."""

    function: str
    reason: str  # that of the first
    passes: list[Pass]


@dataclass(frozen=True)
class Change:
    function: str
    last_right: Pass
    suspects: list[Pass]  # one of these changed the results; they are wrong after the last
    findings: list[Finding]


@dataclass
class Bisection:
    passes: int = 0
    checked: int = 0  # how often a function, after a pass, still gave its first results
    gaps: list[Gap] = field(default_factory=list)
    change: Change | None = None
    failed: Pass | None = None  # in which the compiler gave up

    @property
    def verdict(self) -> Verdict:
        if self.change:
            return Verdict.FAIL
        is_whole = self.checked and not self.gaps and not self.failed
        return Verdict.PASS if is_whole else Verdict.UNDETERMINED

    @property
    def first_wrong(self) -> Pass | None:
        """None also where the change lies in a gap, and so more than one pass may have made it."""
        return self.change.suspects[0] if self.change and len(self.change.suspects) == 1 else None


@dataclass
class _History:
    """What is known of one function so far."""

    yardstick: Yardstick | None = None
    arguments: list[Array] = field(default_factory=list)
    signature: tuple[object, ...] = ()
    last_right: Pass | None = None
    gap: Gap | None = None  # since `last_right`
    digest: bytes = b""  # of its latest text


class _Unchecked(Exception):
    """Why a function cannot be compared with its earlier self."""


class _NewSignature(_Unchecked):
    """The function is its own yardstick from here on."""


def bisect(
    dump: Iterable[Snapshot],
    inputs_for: Callable[[Program], Iterable[Array]],
    only: str | None = None,
    on_pass: Callable[[str], None] = lambda text: None,
) -> Bisection:
    """It stops reading at the first change. `only` is the name of the one function to follow."""
    report = Bisection()
    histories: dict[str, _History] = {}
    stubs: set[str] = set()
    for snapshot in dump:
        now = Pass(snapshot.number, snapshot.name, snapshot.line)
        report.passes = now.number
        on_pass(f"pass {now.number}, {now.name}")
        if snapshot.has_failed:  # its IR is half made, and may follow the compiler's complaints
            report.failed = now
            return report
        found = list(functions(snapshot.text))
        stubs.update(name.removesuffix(ASYNC) for name, _ in found if name.endswith(ASYNC))
        for name, text in found:
            family = name.removesuffix(ASYNC)
            if name not in stubs and only in (None, name, family):
                history = histories.setdefault(family, _History())
                source = snapshot.text if _NEEDS_MODULE.search(text) else text
                _follow(
                    report, history, now, name, source if snapshot.is_whole else None, inputs_for
                )
                if report.change:
                    return report
        if not found and histories and "llvm.func" in snapshot.text:
            _note_gap(report, histories.setdefault("", _History()), now, "", "it is LLVM's dialect")
    if not histories:
        wanted = f"@{only}" if only else "a public function"
        raise ArgumentError(
            f"no IR dump of {wanted} is here; save what the compiler prints to standard error "
            "under --mlir-print-ir-after-all"
        )
    return report


def _follow(
    report: Bisection,
    history: _History,
    now: Pass,
    name: str,
    text: str | None,
    inputs_for: Callable[[Program], Iterable[Array]],
) -> None:
    digest = hashlib.sha256((text or "").encode()).digest()
    is_unchanged, history.digest = digest == history.digest, digest
    try:
        if text is None:
            raise _Unchecked(f"the text is longer than the limit of {MAX_CHARACTERS >> 20} MiB")
        if is_unchanged and history.gap:
            raise _Unchecked(history.gap.reason)
        findings = [] if is_unchanged else _compared(history, parse(text, func=name), inputs_for)
    except (_Unchecked, AttnladderError) as error:
        reason = error.reason if isinstance(error, IRError) else str(error)
        _note_gap(report, history, now, name, reason.partition("\n")[0].partition(";")[0])
        if isinstance(error, _NewSignature):
            history.last_right, history.gap = now, None
        return
    if wrong := [each for each in findings if each.judgement.verdict is Verdict.FAIL]:
        assert history.last_right
        suspects = [*(history.gap.passes if history.gap else []), now]
        report.change = Change(name, history.last_right, suspects, wrong)
    elif unsure := [each for each in findings if each.judgement.verdict is Verdict.UNDETERMINED]:
        _note_gap(report, history, now, name, unsure[0].judgement.reason)
    else:
        report.checked += history.last_right is not None
        history.last_right, history.gap = now, None


def _note_gap(report: Bisection, history: _History, now: Pass, name: str, reason: str) -> None:
    if history.gap is None:
        history.gap = Gap(name, reason, [])
        report.gaps.append(history.gap)
    history.gap.passes.append(now)


def _compared(
    history: _History, program: Program, inputs_for: Callable[[Program], Iterable[Array]]
) -> list[Finding]:
    """The verdicts on the function's results. It has none if it is itself the new yardstick."""
    function = program.function
    types = [value.type for value in function.body.arguments], function.result_types
    signature = tuple([(type.dtype, type.shape) for type in each] for each in types)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a module's own checks are not our subject
        if history.yardstick and signature == history.signature:
            results = program.run_partly_lifted(history.arguments, INTERPRETER)
            return history.yardstick.judge(results, diagnose=True)
        if not function.result_types:
            raise _Unchecked("it has no results on tensors")
        is_first = history.yardstick is None
        arguments = binding.bind(function, list(inputs_for(program)))
        history.yardstick = Yardstick(program, arguments)
    history.arguments, history.signature = arguments, signature
    if not is_first:
        raise _NewSignature("its arguments or results have changed their types")
    return []
