"""`affine`: the arithmetic on indices that tiling leaves behind."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core.attributes import SEGMENTS, UNIT, DenseArray
from attnladder.reference.ir.core.loops import Map
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.ops.constraints import pointwise_sizes
from attnladder.reference.ir.ops.definition import ANY_NUMBER, OpDefinition
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer


def _parse_map(parser: Parser, op: Op) -> None:
    """`map(%dims)[%symbols]`"""
    op.attributes["map"] = parser.attribute()
    op.operands = parser.bracketed("(", parser.operand)
    if parser.at("["):
        op.operands += parser.bracketed("[", parser.operand)
    op.attributes |= parser.dictionary()
    op.add_result(indices.INDEX)


def _write_map(printer: Printer, op: Op) -> list[str]:
    map = op.attributes["map"]
    dims, symbols = printer.names(op.operands[: map.loops]), printer.names(op.operands[map.loops :])
    applied = f"{printer.attribute(map)}({dims}){symbols and f'[{symbols}]'}"
    return [applied, printer.dictionary(op, "map")]


def _applying(choose: Callable[[Any, Any], Any] | None) -> OpDefinition:
    """An op that applies a map, and may `choose` among its results."""

    def verify(op: Op) -> None:
        map = op.attribute("map")
        if not isinstance(map, Map) or map.loops + map.symbols != len(op.operands):
            raise Invalid(f"it needs an affine_map of its {len(op.operands)} operands")
        if not map.results or (len(map.results) > 1 and choose is None):
            raise Invalid(f"its map cannot have {len(map.results)} results")
        indices.require_indices(*op.operands, op.result)

    def evaluate(interpreter: Interpreter, op: Op, *arrays: Array) -> Any:
        map = op.attributes["map"]
        results = map.apply(arrays[: map.loops], arrays[map.loops :])
        return reduce(choose, results) if choose else results[0]

    return OpDefinition(
        evaluate, verify, ANY_NUMBER, syntax=_parse_map, write=_write_map, sizes=pointwise_sizes
    )


# A linear index and its digits. The basis may leave out the first digit's size, which is not used.


def _parse_delinearize(parser: Parser, op: Op) -> None:
    op.operands = [parser.operand()]
    parser.expect("into")
    op.attributes["static_basis"] = parser.mixed_list(op, "(")
    op.attributes |= parser.dictionary()
    parser.expect(":")
    for type in parser.types():
        op.add_result(type)


def _parse_linearize(parser: Parser, op: Op) -> None:
    if parser.accept("disjoint"):
        op.attributes["disjoint"] = UNIT
    op.operands = parser.bracketed("[", parser.operand)
    digits = len(op.operands)
    parser.expect("by")
    op.attributes["static_basis"] = parser.mixed_list(op, "(")
    op.attributes[SEGMENTS] = DenseArray("i32", [digits, len(op.operands) - digits])
    op.attributes |= parser.dictionary()
    parser.expect(":")
    op.add_result(parser.type())


def _verify_basis(op: Op, digits: int) -> None:
    indices.require_indices(*op.operands, *op.results)
    if digits < 1 or len(op.integers("static_basis")) not in (digits, digits - 1):
        raise Invalid(f"its basis does not fit {digits} indices")


def _verify_delinearize(op: Op) -> None:
    indices.mixed_lists(op, ["static_basis"], op.operands[1:])
    _verify_basis(op, len(op.results))


def _delinearize(interpreter: Interpreter, op: Op, index: Array, *sizes: Array) -> list[Array]:
    (basis,) = indices.mixed_lists(op, ["static_basis"], sizes)
    digits = []
    for size in basis[::-1][: len(op.results) - 1]:
        if np.min(size) < 1:
            raise Invalid(f"its basis holds {np.min(size)}")
        index, digit = np.divmod(index, size)
        digits.append(digit)
    return [index, *digits[::-1]]


def _digit_count(op: Op) -> int:
    return len(op.operands) - indices.dynamic_count(op, "static_basis")


def _linearize(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    count = _digit_count(op)
    (basis,) = indices.mixed_lists(op, ["static_basis"], arrays[count:])
    index = arrays[0]
    for digit, size in zip(arrays[1:count], basis[len(basis) - count + 1 :], strict=True):
        index = index * size + digit
    return index


OPS = {
    "affine.apply": _applying(None),
    "affine.min": _applying(np.minimum),
    "affine.max": _applying(np.maximum),
    "affine.delinearize_index": OpDefinition(
        _delinearize,
        _verify_delinearize,
        ANY_NUMBER[1:],
        syntax=_parse_delinearize,
        results=ANY_NUMBER,
        sizes=pointwise_sizes,
    ),
    "affine.linearize_index": OpDefinition(
        _linearize,
        lambda op: _verify_basis(op, _digit_count(op)),
        ANY_NUMBER,
        syntax=_parse_linearize,
        sizes=pointwise_sizes,
    ),
}
