"""Running a structured op: a nest of loops around a region that is written for scalars.

The loops are not run. Each operand becomes a view with one axis for each loop, and the region runs
once on those arrays, so a transpose or a broadcast costs nothing. A reduction becomes NumPy's, and
a sum of products becomes a product of matrices. Only what fits neither, such as an argmax, steps
through its reduction loops.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import loops as nest
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.affine_maps import AffineMap
from attnladder.reference.ir.core.ssa import Block, Op, Value, remove_unused
from attnladder.reference.ir.ops.definition import OpDefinition
from attnladder.reference.ir.ops.full_interpreter import Interpreter

_LOGICAL = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)


class Reduction(NamedTuple):
    """`out = combiner(out, term)`, where the term is one factor or the product of two.

    A sum is kept in f32 at least, and rounded once.
    """

    combiner: np.ufunc
    factors: list[Value]


def reduction(ops: Mapping[str, OpDefinition], body: Block, result: int) -> Reduction | None:
    """How the region updates one of its outs, if it is in that way."""
    out, op = body.arguments[result - len(body.yielded)], body.yielded[result].producer
    if op is None or (combiner := ops[op.name].combiner) is None:
        return None
    if out.type.element == "i1" and combiner not in _LOGICAL:  # NumPy's bools do not wrap around
        return None
    terms = [operand for operand in op.operands if operand is not out]
    if len(terms) != 1:
        return None
    product = terms[0].producer
    if combiner is np.add and product in body.ops and ops[product.name].combiner is np.multiply:
        return Reduction(combiner, product.operands)
    return Reduction(combiner, terms)


def run(
    interpreter: Interpreter,
    op: Op,
    maps: Sequence[nest.Map],
    arrays: Sequence[Array],
    parallel: Collection[int],
) -> list[Array]:
    """The op's results. `parallel` has the loops that it declares to have no order."""
    body, count = op.regions[0], len(op.results)
    if not any(map.results for map in maps):  # so it also runs inside another op's region
        return interpreter.run_block(body, arrays)
    sizes = nest.loop_sizes(op, [array.shape for array in arrays], maps)
    loops = [range(sizes[loop]) for loop in sorted(sizes)]
    if not all(loops):
        return list(arrays[-count:])
    out_loops = [nest.plain_loops(map) for map in maps[-count:]]
    reduced = [[loop for loop in sorted(sizes) if loop not in own] for own in out_loops]
    fills_its_outs = all(map(_is_onto, maps[-count:], arrays[-count:]))
    if not fills_its_outs or (plan := _plan(interpreter.ops, body, reduced, parallel)) is None:
        return _step_by_step(interpreter, body, maps, arrays, loops, sorted(set().union(*reduced)))

    points = [
        nest.along_loops(array, map, sorted(sizes), sizes)
        if isinstance(map, AffineMap)
        else array[nest.positions(map, loops, array.shape)]
        for array, map in zip(arrays, maps, strict=True)
    ]
    block, reductions = plan
    space = [len(each) for each in loops]
    terms = (np.broadcast_to(x, space) for x in interpreter.run_region(block, points, loops))
    results = []
    for how, axes, own, out in zip(reductions, reduced, out_loops, arrays[-count:], strict=True):
        if how is None:  # where parallel steps write to one element, the last one stays
            last = tuple(slice(-1, None) if loop in axes else slice(None) for loop in sorted(sizes))
            results.append(_laid_out(np.asarray(next(terms)[last]), own))
            continue
        factors = [interpreter.widened(next(terms)) for _ in how.factors]
        if len(factors) == 2:
            total = numerics.contract(factors[0], factors[1], axes)
        else:
            total = numerics.reduce(how.combiner, factors[0], axes)
        old = interpreter.widened(out)
        results.append(numerics.elementwise(how.combiner, old, _laid_out(total, own)))
    return results


def _is_onto(map: nest.Map, out: Array) -> bool:
    """Whether each element of `out` is written."""
    loops = [loop for loop, size in zip(nest.plain_loops(map), out.shape, strict=True) if size != 1]
    return isinstance(map, AffineMap) and None not in loops and len(set(loops)) == len(loops)


def _plan(
    ops: Mapping[str, OpDefinition],
    body: Block,
    reduced: list[list[int]],
    parallel: Collection[int],
) -> tuple[Block, list[Reduction | None]] | None:
    """A region that yields each reduction's factors in place of its result, if there is one."""
    ordered = [any(axis not in parallel for axis in axes) for axes in reduced]
    reductions = [
        reduction(ops, body, index) if each else None for index, each in enumerate(ordered)
    ]
    outs = body.arguments[-len(reduced) :]
    wanted: list[Value] = []
    for how, is_ordered, value in zip(reductions, ordered, body.yielded, strict=True):
        if is_ordered and how is None:
            return None
        wanted += how.factors if how else [value]
    end = body.ops[-1]
    block = Block(body.arguments, [*body.ops[:-1], Op(end.name, end.location, wanted)])
    remove_unused(block)
    running = {out for out, how in zip(outs, reductions, strict=True) if how}
    if any(running.intersection(op.operands) for op in block.walk()):
        return None
    return block, reductions


def _laid_out(points: Array, loops: list[int | None]) -> Array:
    """From an axis for each loop to the axes of an out."""
    shape = [1 if loop is None else points.shape[loop] for loop in loops]
    strides = [0 if loop is None else points.strides[loop] for loop in loops]
    return numerics.strided(points, shape, strides)


def _step_by_step(
    interpreter: Interpreter,
    body: Block,
    maps: Sequence[nest.Map],
    arrays: Sequence[Array],
    loops: list[range],
    serial: list[int],
) -> list[Array]:
    """Run the `serial` loops in order, and all the others at once in each step."""
    count = len(body.yielded)
    outs = [
        numerics.writable(interpreter.rounded(array, value.type))
        for array, value in zip(arrays[-count:], body.yielded, strict=True)
    ]
    arrays, here = [*arrays[:-count], *outs], list(loops)
    for point in nest.each_point([loops[loop] for loop in serial]):
        for loop, index in zip(serial, point, strict=True):
            here[loop] = range(index, index + 1)
        places = [nest.positions(map, here, x.shape) for map, x in zip(maps, arrays, strict=True)]
        points = [array[place].copy() for array, place in zip(arrays, places, strict=True)]
        yielded = interpreter.run_region(body, points, here)
        for out, place, array in zip(outs, places[-count:], yielded, strict=True):
            out[place] = array
    return outs
