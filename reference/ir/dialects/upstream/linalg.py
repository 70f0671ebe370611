"""`linalg`: the loops of each structured op, and `generic`, which spells them out.

A named op such as `matmul` is a `generic` whose maps and region follow from its name.
`linalg_named.py` builds those regions, and `structured.py` runs them all.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core import numerics
from attnladder.reference.ir.core.attributes import AffineMap, Constant, Opaque
from attnladder.reference.ir.core.loops import (
    Map,
    checked_maps,
    loop_index,
    loop_sizes,
    plain_loops,
)
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.core.types import fits
from attnladder.reference.ir.dialects.upstream import structured, tensor
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.constraints import Constraints, axis_terms, pointwise_sizes
from attnladder.reference.ir.ops.definition import (
    ANY_NUMBER,
    OpDefinition,
    Role,
    Storage,
    along,
    require_float,
    require_same_element,
    require_shape,
)
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text import forms, writers
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

GENERIC, FILL = "linalg.generic", "linalg.fill"
TRANSPOSE, BROADCAST, REDUCE = "linalg.transpose", "linalg.broadcast", "linalg.reduce"

# The maps of the products, as `np.einsum` would write them.
PRODUCTS = {
    "linalg.dot": "k,k,",
    "linalg.matvec": "mk,k,m",
    "linalg.vecmat": "k,kn,n",
    "linalg.matmul": "mk,kn,mn",
    "linalg.matmul_transpose_a": "km,kn,mn",
    "linalg.matmul_transpose_b": "mk,nk,mn",
    "linalg.batch_matvec": "bmk,bk,bm",
    "linalg.batch_vecmat": "bk,bkn,bn",
    "linalg.batch_matmul": "bmk,bkn,bmn",
    "linalg.batch_matmul_transpose_a": "bkm,bkn,bmn",
    "linalg.batch_matmul_transpose_b": "bmk,bnk,bmn",
    "linalg.batch_reduce_matmul": "bmk,bkn,mn",
    "linalg.mmt4d": "mkMK,nkNK,mnMN",
    "linalg.batch_mmt4d": "bmkMK,bnkNK,bmnMN",
}


def maps_of(op: Op) -> list[Map]:
    """The indexing maps of a structured op, written or implied."""
    if op.name in (GENERIC, "linalg.contract") or "indexing_maps" in op.attributes:
        return checked_maps(op, op.attribute("indexing_maps"))
    results = _implied_results(op)
    count = max((loop + 1 for loops in results for loop in loops), default=0)
    return checked_maps(op, [AffineMap(count, tuple(loops)) for loops in results])


def _implied_results(op: Op) -> list[list[int]]:
    if op.name in PRODUCTS:
        order = [letter for letter in "bmnkMNK" if letter in PRODUCTS[op.name]]
        return [list(map(order.index, letters)) for letters in PRODUCTS[op.name].split(",")]
    loops = list(range(len(op.operands[0 if op.name == REDUCE else -1].type.shape)))
    if op.name == TRANSPOSE:
        permutation = op.integers("permutation")
        if sorted(permutation) != loops:
            raise Invalid(f"{permutation} is not a permutation of {len(loops)} axes")
        return [list(map(permutation.index, loops)), loops]
    if op.name in (BROADCAST, REDUCE):
        dropped = op.integers("dimensions")
        others = [loop for loop in loops if loop not in dropped]
        if len(others) + len(dropped) != len(loops):
            raise Invalid(f"{dropped} are not distinct axes among {len(loops)}")
        count = len(op.results)
        return [others, loops] if op.name == BROADCAST else [loops] * count + [others] * count
    return [loops if operand.type.shape else [] for operand in op.operands]


def is_structured(op: Op) -> bool:
    return op.name.startswith("linalg.") and bool(op.regions)


def require_results_like_outs(op: Op) -> None:
    for result, out in zip(op.results, op.operands[-len(op.results) :], strict=True):
        indices.require_tensors(result)
        require_same_element(result, out)
        if not fits(result.type.shape, out.type.shape):
            raise Invalid(f"it gives a {result.type} for {out.name}, a {out.type}")


def _verify(op: Op) -> None:
    if len(op.operands) < len(op.results):
        raise Invalid("it needs one of its outs for each result")
    require_results_like_outs(op)
    maps, body = maps_of(op), op.regions[0]
    loop_sizes(op, [operand.type.shape for operand in op.operands], maps)
    if unused := set(range(maps[0].loops)).difference(*(plain_loops(map) for map in maps)):
        raise Invalid(f"loop d{min(unused)} indexes no operand, so it has no length")
    if op.name == GENERIC and len(iterator_types(op)) != maps[0].loops:
        raise Invalid(f"`iterator_types` must name {maps[0].loops} loops, as its maps do")
    if len(body.arguments) != len(op.operands) or len(body.yielded) != len(op.results):
        raise Invalid("its region must take one value an operand, and yield one a result")
    scalars, tensors = body.arguments + body.yielded, op.operands + op.results
    for scalar, whole in zip(scalars, tensors, strict=True):
        require_same_element(scalar, whole)
    require_scalar_region(op)


def iterator_types(op: Op) -> list[str]:
    given = op.attribute("iterator_types")
    kinds = [x.body for x in given if isinstance(x, Opaque)] if isinstance(given, list) else [""]
    if not set(kinds) <= {"parallel", "reduction"} or len(kinds) != len(given):
        raise Invalid('each of its `iterator_types` must be "parallel" or "reduction"')
    return kinds


def require_scalar_region(op: Op) -> None:
    for value in op.regions[0].arguments + op.regions[0].yielded:
        if value.type.is_tensor:
            raise Invalid(f"its region must work on scalars, but {value.name} is {value.type}")


def _run(interpreter: Interpreter, op: Op, *arrays: Array) -> list[Array]:
    kinds = iterator_types(op) if op.name == GENERIC else []
    parallel = [loop for loop, kind in enumerate(kinds) if kind == "parallel"]
    return structured.run(interpreter, op, maps_of(op), arrays, parallel)


def structured_sizes(constraints: Constraints, op: Op) -> None:
    """The axes that one loop runs over are equal, and each result is shaped as one of the outs."""
    maps = maps_of(op)
    for map, operand in zip(maps, op.operands, strict=True):
        for loop, size in zip(plain_loops(map), axis_terms(operand), strict=True):
            if loop is not None:
                constraints.equate((op, loop), size)
    constraints.same_values(op.results[::-1], op.operands[::-1])
    if maps[0].loops:
        constraints.loops = [(op, loop) for loop in range(maps[0].loops)]


def definition(syntax: Callable[[Parser, Op], None], **details: Any) -> OpDefinition:
    """That of a structured op."""
    common = OpDefinition(
        _run, _verify, ANY_NUMBER[1:], regions=1, sizes=structured_sizes, storage=Storage.OUTS
    )
    return replace(common, syntax=syntax, **details)


def _parse_index(parser: Parser, op: Op) -> None:
    dim = parser.attribute()  # `0 : index` reads as a typed number
    op.attributes |= parser.dictionary()
    if isinstance(dim, Constant):
        op.add_result(dim.type)
    else:
        parser.expect(":")
        op.add_result(parser.type())
    op.attributes["dim"] = dim
    op.attributes["dim"] = op.integer("dim")


def _write_index(printer: Printer, op: Op) -> list[str]:
    return [str(op.integer("dim")), printer.dictionary(op, "dim"), ": index"]


def _verify_index(op: Op) -> None:
    if op.integer("dim") < 0 or op.result.type != indices.INDEX:
        raise Invalid("it takes the number of a loop, and gives an index")


def _index(interpreter: Interpreter, op: Op) -> Array:
    if op.integer("dim") >= len(interpreter.loops):
        raise Invalid(f"there is no loop {op.integer('dim')} around it")
    return loop_index(interpreter.loops, op.integer("dim"))


def _parse_softmax(parser: Parser, op: Op) -> None:
    op.attributes |= parser.dictionary()
    parser.expect("dimension")
    op.attributes["dimension"] = tensor.parse_axis(parser)
    forms.ins_and_outs(parser, op)


def _verify_softmax(op: Op) -> None:
    require_float(op.operands[0], op.result)
    require_results_like_outs(op)
    require_shape(op, op.operands[0].type.shape)
    if op.integer("dimension") not in range(len(op.result.type.shape)):
        raise Invalid(f"{op.result.type} has no axis {op.integer('dimension')}")


def _softmax(interpreter: Interpreter, op: Op, scores: Array, out: Array) -> Array:
    def rounded(array: Array) -> Array:
        return interpreter.widened(interpreter.rounded(array, op.result.type))

    return numerics.softmax(interpreter.widened(scores), op.integer("dimension"), rounded)


INDEX = OpDefinition(_index, _verify_index, 0, Role.INDEX, _parse_index, write=_write_index)

OPS = {
    GENERIC: definition(forms.structured, results=ANY_NUMBER[1:], write=writers.structured),
    "linalg.index": INDEX,
    "linalg.softmax": OpDefinition(
        _softmax,
        _verify_softmax,
        2,
        Role.SOFTMAX,
        _parse_softmax,
        operand_axes=lambda op: [along([op.integer("dimension")], len(op.result.type.shape))],
        sizes=pointwise_sizes,
        storage=Storage.OUTS,
    ),
}
