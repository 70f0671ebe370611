"""One case: validate every contender, and then time those that are right."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from attnladder.api import attention, attention_backward
from attnladder.bench import cases, timing
from attnladder.bench.cases import Case, Inputs
from attnladder.bench.machine import READ_BYTES, Machine
from attnladder.bench.peers import Contender, Peer, joined, pytorch_backward
from attnladder.optimized.cpu.backward.simd import cpu_backward
from attnladder.optimized.cpu.isa import INSTRUCTION_SETS
from attnladder.optimized.cpu.simd import cpu
from attnladder.reference.core import arguments
from attnladder.reference.core.backward_problem import BackwardProblem
from attnladder.reference.core.formats import Array
from attnladder.reference.core.precision import Precision, working_precision
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.oracle.gradient_bound import backward_problem, expect_gradients
from attnladder.rungs import RUNGS
from attnladder.signatures import host_call

OURS = "cpu"
MOST_FLOPS_CHECKED_IN_FULL = 10**10
SAMPLED_QUERIES = 128


@dataclass
class Measurement:
    case: str
    flops: int
    bytes: int
    seconds: dict[str, float] = field(default_factory=dict)  # each contender's median
    speedup: dict[str, float] = field(default_factory=dict)  # of `cpu`, over each of the others
    ceilings: dict[str, float] = field(default_factory=dict)  # "fma" in FLOP/s, "read" in bytes/s
    share: dict[str, float] = field(default_factory=dict)  # how much of each ceiling `cpu` reaches
    wrong: dict[str, str] = field(default_factory=dict)  # contenders out of bounds, and how
    missing: dict[str, str] = field(default_factory=dict)  # peers that cannot run here, and why


Entry = tuple[Contender, Inputs]


def against_peers(
    case: Case, peers: Mapping[str, Peer], machine: Machine, rounds: int, *, ceilings: bool
) -> Measurement:
    inputs = cases.build(case)
    entries = {OURS: (_ours(inputs, case.threads or machine.threads, machine.isa), inputs)}
    missing = {}
    if baseline := case.baseline:
        other = cases.build(baseline)
        entries[baseline.name] = (
            _ours(other, baseline.threads or machine.threads, machine.isa),
            other,
        )
    else:
        for name, prepare in peers.items():
            try:
                if contender := prepare(inputs.problem(), machine.threads):
                    entries[name] = contender, inputs
            except ImportError as error:
                missing[name] = str(error)
    measured = _measure(case, entries, rounds, machine if ceilings else None)
    return replace(measured, missing=missing)


def backward_against_pytorch(case: Case, machine: Machine, rounds: int) -> Measurement:
    inputs = cases.build(case)
    assert inputs.grad_out is not None
    entries, missing = {OURS: (_our_backward(inputs, machine.threads, machine.isa), inputs)}, {}
    try:
        peer = pytorch_backward(inputs.problem(), inputs.grad_out, machine.threads)
        entries["PyTorch"] = peer, inputs
    except ImportError as error:
        missing["PyTorch"] = str(error)
    return replace(_measure(case, entries, rounds, machine), missing=missing)


def every_rung(case: Case, machine: Machine, rounds: int) -> Measurement:
    inputs = cases.build(case)

    def on(rung: str) -> Contender:
        return Contender(lambda: attention(*inputs.arrays, rung=rung, **inputs.options))

    below, name = {}, RUNGS[OURS].below
    while name is not None:
        below[name], name = (on(name), inputs), RUNGS[name].below
    entries = dict(reversed(below.items()))
    entries[f"{OURS}, 1 thread"] = _ours(inputs, 1, machine.isa), inputs
    entries[OURS] = _ours(inputs, machine.threads, machine.isa), inputs
    return _measure(case, entries, rounds, None)


def tile_sizes(case: Case, sizes: list[int], machine: Machine, rounds: int) -> Measurement:
    inputs = cases.build(case)
    entries = {
        str(size): (_ours(inputs, machine.threads, machine.isa, size), inputs) for size in sizes
    }
    return _measure(case, entries, rounds, None)


def _ours(inputs: Inputs, threads: int, isa: str, block_kv: int | None = None) -> Contender:
    """Through `attention`, as a user calls it, unless a setting that it lacks is asked for."""
    q, k, v = inputs.arrays
    options: dict[str, Any] = inputs.options | {"threads": threads}
    if isa != INSTRUCTION_SETS[0] or block_kv:
        checked = partial(host_call, "auto", q, k, v, options)  # the checks that `attention` makes
        return Contender(lambda: cpu(checked()[1], isa=isa, block_kv=block_kv).out)
    as_bhsd = partial(arguments.operand, "out", layout=options.get("layout", "bhsd"))
    return Contender(lambda: attention(q, k, v, **options), as_bhsd)


def _our_backward(inputs: Inputs, threads: int, isa: str) -> Contender:
    options: dict[str, Any] = inputs.options | {"threads": threads}
    results = attention(*inputs.arrays, return_lse=True, **options)
    given = inputs.grad_out, *inputs.arrays, *results
    if isa != INSTRUCTION_SETS[0]:
        return Contender(
            lambda: cpu_backward(BackwardProblem(*given, **options), isa=isa).values(), joined
        )
    return Contender(lambda: attention_backward(*given, **options), joined)


def _measure(
    case: Case, entries: Mapping[str, Entry], rounds: int, machine: Machine | None
) -> Measurement:
    problem = next(iter(entries.values()))[1].problem()
    measured = Measurement(case.name, cases.flops(problem), cases.bytes_moved(problem))
    if case.backward:  # five products in place of two, and a gradient for each array
        measured.flops, measured.bytes = measured.flops * 5 // 2, measured.bytes * 2
    measured.wrong = dict(_faults(entries))
    calls: dict[str, Callable[[], Any]] = {
        name: contender.run
        for name, (contender, _) in entries.items()
        if name not in measured.wrong
    }
    # The ceilings take turns with the contenders, so that they meet the same clock and neighbours.
    probes = {"fma": machine.multiply_add, "read": machine.read} if machine else {}
    seconds = timing.alternate(calls | probes, rounds)

    measured.seconds = {name: median(seconds[name]) for name in calls}
    if OURS in calls:
        ratio = {name: timing.paired_ratio(each, seconds[OURS]) for name, each in seconds.items()}
        measured.speedup = {name: ratio[name] for name in calls if name != OURS}
        if machine:
            for name, in_probe, in_case in (
                ("fma", machine.multiply_add_flops, measured.flops),
                ("read", READ_BYTES, measured.bytes),
            ):
                measured.ceilings[name] = in_probe / median(seconds[name])
                measured.share[name] = ratio[name] * in_case / in_probe
    return measured


def _faults(entries: Mapping[str, Entry]) -> Iterator[tuple[str, str]]:
    """Contenders that share their inputs and their precision share one reference."""
    references: dict[tuple[int, Precision], tuple[tuple[slice, ...], Array, Array]] = {}
    for name, (contender, inputs) in entries.items():
        problem = inputs.problem()
        precision = (contender.precision or working_precision(problem)).resolve(problem)
        if (id(inputs), precision) not in references:
            references[id(inputs), precision] = _reference(inputs, precision)
        rows, expected, bound = references[id(inputs), precision]
        out = np.asarray(contender.to_array(contender.run()))
        comparison = compare(out[rows], expected, bound)
        if not comparison.ok:
            yield name, comparison.explain("out" if inputs.grad_out is None else "gradients")


def _reference(inputs: Inputs, precision: Precision) -> tuple[tuple[slice, ...], Array, Array]:
    """The part of the result to check, its exact value, and its bound."""
    if inputs.grad_out is not None:
        backward = backward_problem(inputs.grad_out, *inputs.arrays, **inputs.options)
        answers = expect_gradients(backward, precision, backward.gradient_dtypes)
        exact, bound = zip(*((each.exact, each.bound) for each in answers.values()), strict=True)
        return (), joined(exact), joined(bound)
    problem, rows = inputs.problem(), slice(None)
    # Without options a row does not depend on its position, so a huge case can be sampled.
    if cases.flops(problem) > MOST_FLOPS_CHECKED_IN_FULL and not inputs.options:
        rows = slice(None, None, problem.queries // SAMPLED_QUERIES | 1)
        problem = Inputs((problem.q[:, :, rows], problem.k, problem.v), {}).problem()
    expected = expect(problem, precision)
    return (slice(None), slice(None), rows), expected.out, expected.out_bound
