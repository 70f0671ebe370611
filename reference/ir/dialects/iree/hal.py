"""The ops through which a function in IREE's dumps meets memory.

None is ever run: `boundary` turns them into arguments and results. So their readers keep the
memory, the tensor and its sizes, and pass over where and when it is placed.
"""

from collections.abc import Callable
from dataclasses import replace

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core.attributes import SEGMENTS, DenseArray
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects.iree import flow
from attnladder.reference.ir.dialects.upstream import slices
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.ops.definition import ANY_NUMBER, OpDefinition
from attnladder.reference.ir.ops.full_interpreter import Interpreter
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.text.parser import Parser

IMPORTS = ("hal.tensor.import",)
EXPORTS = ("hal.tensor.export",)
BARRIER = "hal.tensor.barrier"
DIM, CONSTANT = "hal.buffer_view.dim", "hal.interface.constant.load"
TIE_SHAPE, WORKGROUPS = "flow.dispatch.tie_shape", "flow.dispatch.workgroups"
BINDINGS = ("hal.interface.binding.subspan", "stream.binding.subspan")
HINTS = ("iree_tensor_ext.compute_barrier.start", "iree_tensor_ext.compute_barrier.end")
# Once code generation has begun, a binding is a memref, and is read or written whole.
LOAD_ALL, STORE_ALL = "iree_codegen.load_from_buffer", "iree_codegen.store_to_buffer"
SAME_MEMORY = ("amdgpu.fat_raw_buffer_cast", "memref.assume_alignment")
TIED = "tied_operands"  # for each result, the argument that it overwrites, or -1
# IREE has moved these from one dialect to another.
LOADS, STORES, ORDINALS = (
    (f"flow.dispatch.{name}", f"iree_tensor_ext.dispatch.{name}")
    for name in ("tensor.load", "tensor.store", "workload.ordinal")
)


def _to_the_types(parser: Parser, op: Op) -> None:
    """Up to the colon. Of all that stands there, keep the values outside brackets."""
    while not parser.accept(":"):
        if parser.token.kind == "value":
            op.operands.append(parser.operand())
        elif parser.at("(", "[", "{"):
            parser.skip_brackets()
        elif parser.token.kind == "end" or parser.at("}"):
            raise parser.expected("':'")
        else:
            parser.take()


def _sized_type(parser: Parser, sizes: Op | None = None) -> Type:
    """`type{%sizes}`, perhaps after `type as`. The sizes join the operands of `sizes`."""
    type = parser.type()
    if parser.accept("as"):
        type = parser.type()
    if parser.at("{") and "?" in type.text:
        values = parser.bracketed("{", parser.operand)
        if sizes:
            sizes.operands += values
    return type


def _parse_conversion(parser: Parser, op: Op) -> None:
    """`... %value ... : type`, or `: type -> type`"""
    _to_the_types(parser, op)
    type = _sized_type(parser, op)
    type = _sized_type(parser, op) if parser.accept("->", "to", "into") else type
    if op.name != STORE_ALL:
        op.add_result(type)
    parser.dictionary()


def _parse_workgroups(parser: Parser, op: Op) -> None:
    """`[workload](%a) : (type{sizes}) -> type{sizes} = (%binding: type) {body} count(...) {...}`"""
    workload = parser.bracketed("[", parser.operand) if parser.at("[") else []
    arguments = parser.bracketed("(", parser.operand)
    op.operands, tied = workload + arguments, []

    def result() -> None:
        """A type, or `%argument`, or `%argument as type`."""
        source = parser.operand() if parser.token.kind == "value" else None
        if source and source not in arguments:
            raise Invalid(f"a result overwrites {source.name}, which is not an argument")
        tied.append(arguments.index(source) if source else -1)
        type = source.type if source and not parser.accept("as") else parser.type()
        op.operands += parser.bracketed("{", parser.operand) if None in type.shape else []
        op.add_result(type)

    parser.expect(":")
    parser.check_types(arguments, parser.bracketed("(", lambda: flow.sized_type(parser, op)))
    before_results = len(op.operands)
    parser.expect("->")
    parser.bracketed("(", result) if parser.at("(") else result()
    counts = [len(workload), len(arguments), before_results - len(workload + arguments)]
    op.attributes[SEGMENTS] = DenseArray("i32", [*counts, len(op.operands) - before_results])
    op.attributes[TIED] = tied
    if parser.accept("attributes"):
        parser.dictionary()
    parser.expect("=")
    op.regions = flow.body_and_count(parser, parser.bracketed("(", parser.argument))


def overwritten(op: Op) -> list[int]:
    """Of `WORKGROUPS`: its `TIED`, which the text may leave out."""
    return op.integers(TIED) if TIED in op.attributes else [-1] * len(op.results)


def arguments_and_sizes(op: Op) -> tuple[list[Value], list[Value]]:
    """Of `WORKGROUPS`: its arguments, and the size of each `?` in them and then in its results."""
    if len(op.integers(SEGMENTS)) != 4:
        raise Invalid(f"`{SEGMENTS}` must count its four lists of operands")
    workload, arguments, *_ = op.integers(SEGMENTS)
    return op.operands[workload : workload + arguments], op.operands[workload + arguments :]


def _verify_workgroups(op: Op) -> None:
    (arguments, sizes), tied = arguments_and_sizes(op), overwritten(op)
    if len(tied) != len(op.results) or not set(tied) <= set(range(-1, len(arguments))):
        raise Invalid(f"`{TIED}` must give an argument, or -1, for each result")
    if len(op.regions[0].arguments) != len(arguments) + tied.count(-1) or not op.regions[0].ops:
        raise Invalid("its body must take each argument, then each result that is new")
    if len(sizes) != sum(value.type.shape.count(None) for value in arguments + op.results):
        raise Invalid("it needs a size for each ? of its arguments and results")


def _parse_dim(parser: Parser, op: Op) -> None:
    """`<%view : type>[axis] : index`"""
    parser.expect("<")
    op.operands = parser.typed_operands()
    parser.expect(">")
    parser.expect("[")
    op.attributes["index"] = parser.integer()
    parser.expect("]")
    parser.expect(":")
    op.add_result(parser.type())


def _parse_barrier(parser: Parser, op: Op) -> None:
    """`join(%a : type) => %fence : type`"""
    parser.expect("join")
    parser.expect("(")
    op.operands = parser.typed_operands()
    parser.expect(")")
    for operand in op.operands:
        op.add_result(operand.type)
    _to_the_types(parser, op)
    parser.type()


def _parse_access(parser: Parser, op: Op) -> None:
    """`%binding, offsets = [...], sizes = [...], strides = [...] : type -> type`

    A store starts with the tensor that it writes.
    """
    while parser.token.kind == "value":
        op.operands.append(parser.operand())
        parser.expect(",")
    for name in slices.LISTS:
        parser.expect(name.removeprefix("static_"))
        parser.expect("=")
        op.attributes[name] = parser.mixed_list(op)
        parser.accept(",")
    parser.dictionary()
    parser.expect(":")
    _sized_type(parser)
    parser.expect("->")
    type = _sized_type(parser)
    if op.name in LOADS:
        op.add_result(type)


def _verify_dim(op: Op) -> None:
    if op.integer("index") < 0 or op.result.type != INDEX:
        raise Invalid("it takes the number of an axis, and gives an index")


def _not_run(interpreter: Interpreter, op: Op, *arrays: Array) -> Array:
    raise Invalid("it works only in the function that is run, not in one that is called")


def _edge(
    syntax: Callable[[Parser, Op], None],
    operands: range,
    results: int | range = 1,
    verify: Callable[[Op], None] = lambda op: None,  # `boundary` checks what it puts in its place
) -> OpDefinition:
    return OpDefinition(_not_run, verify, operands, syntax=syntax, results=results, any_type=True)


OPS = {
    **dict.fromkeys(
        (*IMPORTS, *EXPORTS, TIE_SHAPE, LOAD_ALL, *SAME_MEMORY, *HINTS, *ORDINALS),
        _edge(_parse_conversion, ANY_NUMBER[1:]),
    ),
    STORE_ALL: _edge(_parse_conversion, range(2, 3), results=0),
    WORKGROUPS: replace(
        _edge(_parse_workgroups, ANY_NUMBER, ANY_NUMBER, _verify_workgroups), regions=2
    ),
    **dict.fromkeys((CONSTANT, *BINDINGS), _edge(_parse_conversion, ANY_NUMBER)),
    **dict.fromkeys(LOADS, _edge(_parse_access, ANY_NUMBER[1:])),
    **dict.fromkeys(STORES, _edge(_parse_access, ANY_NUMBER[2:], results=0)),
    DIM: _edge(_parse_dim, range(1, 2), verify=_verify_dim),
    BARRIER: _edge(_parse_barrier, ANY_NUMBER[1:], ANY_NUMBER),
}
