"""`scf.forall`: a nest of loops whose steps each fill their own slices of shared tensors."""

from dataclasses import replace

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import SEGMENTS, DenseArray
from attnladder.reference.ir.core.loops import each_point
from attnladder.reference.ir.core.ssa import Block, Op
from attnladder.reference.ir.dialects.upstream import scf, slices
from attnladder.reference.ir.dialects.upstream.func import TERMINATOR
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.definition import ANY_NUMBER, Storage
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

IN_PARALLEL = "scf.forall.in_parallel"
_BOUNDS = LOWER, UPPER, STEP = ("staticLowerBound", "staticUpperBound", "staticStep")


def _parse(parser: Parser, op: Op) -> None:
    """`(%i) in (8)` or `(%i) = (0) to (8) step (2)`, then `shared_outs(...) -> (types) {...}`"""
    loops = parser.bracketed("(", lambda: parser.new_value(indices.INDEX))
    op.attributes[LOWER] = DenseArray("i64", [0] * len(loops))
    op.attributes[STEP] = DenseArray("i64", [1] * len(loops))
    words = {"in": UPPER} if parser.at("in") else {"=": LOWER, "to": UPPER, "step": STEP}
    for word, name in words.items():
        parser.expect(word)
        op.attributes[name] = parser.mixed_list(op, "(")
    shared = scf.parse_carried(parser, op) if parser.accept("shared_outs") else []
    counts = [indices.dynamic_count(op, name) for name in _BOUNDS]
    op.attributes[SEGMENTS] = DenseArray("i32", [*counts, len(shared)])
    scf.parse_results(parser, op)
    op.regions = [parser.region(loops + shared, implicit=IN_PARALLEL)]
    end = op.regions[0].ops[-1]
    end.regions = end.regions or [Block()]
    op.attributes |= parser.dictionary()


def _parse_in_parallel(parser: Parser, op: Op) -> None:
    op.regions = [parser.region()]
    op.attributes |= parser.dictionary()


def _write_in_parallel(printer: Printer, op: Op) -> list[str]:
    return [printer.region(op.regions[0]), printer.dictionary(op)]


def _inserts(op: Op) -> list[Op]:
    return [each for region in op.regions[0].ops[-1].regions for each in region.ops]


def _verify(op: Op) -> None:
    body, dynamic = op.regions[0], indices.dynamic_count(op, *_BOUNDS)
    if not body.ops:
        raise Invalid(f"its region must end in {IN_PARALLEL}")
    loops = len(op.integers(UPPER))
    if any(len(each) != loops for each in indices.mixed_lists(op, _BOUNDS, op.operands[:dynamic])):
        raise Invalid("it needs two bounds and a step for each loop")
    indices.require_indices(*op.operands[:dynamic], *body.arguments[:loops])
    if len(body.arguments) != loops + len(op.results):
        raise Invalid("its region must take an index for each loop, and each shared tensor")
    scf.require_types("its results are", op.results, op.operands[dynamic:])
    scf.require_types("its region takes", body.arguments[loops:], op.results)
    for insert in _inserts(op):
        if insert.name != slices.PARALLEL_INSERT or insert.operands[1] not in body.arguments:
            raise Invalid(f"{IN_PARALLEL} may only insert slices into the shared tensors")


def _forall(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
    body, dynamic = op.regions[0], indices.dynamic_count(op, *_BOUNDS)
    bounds = indices.mixed_lists(op, _BOUNDS, list(map(indices.number, arrays[:dynamic])))
    if min(bounds[-1], default=1) < 1:
        raise Invalid(f"its step is {min(bounds[-1])}, and must be positive")
    shared = body.arguments[len(bounds[0]) :]
    results = {
        value: numerics.writable(interpreter.rounded(array, value.type))
        for value, array in zip(shared, arrays[dynamic:], strict=True)
    }
    inserts = _inserts(op)
    wanted = [operand for insert in inserts for operand in insert.operands]
    step = Block(body.arguments, [*body.ops[:-1], Op(scf.YIELD, op.location, wanted)])
    for point in each_point(list(map(range, *bounds))):
        found = interpreter.run_block(step, [*map(np.asarray, point), *arrays[dynamic:]])
        values = dict(zip(wanted, found, strict=True)) | results
        for insert in inserts:
            slices.insert_in_place(insert, *(values[operand] for operand in insert.operands))
    return list(results.values())


OPS = {
    "scf.forall": scf.control_flow(
        _forall, _verify, ANY_NUMBER, syntax=_parse, regions=1, sizes=scf.carried_sizes
    ),
    IN_PARALLEL: replace(
        TERMINATOR,
        operands=0,
        syntax=_parse_in_parallel,
        regions=1,
        write=_write_in_parallel,
        terminated=False,
        storage=Storage.REGIONS,
    ),
}
