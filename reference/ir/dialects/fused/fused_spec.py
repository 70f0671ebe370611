"""What the fused op says, and how that is spelled.

    %out = attnladder.attention "b0=1 b1=14 m=4 n=16 d=64 e=64"
        query %q "1 b1 m d"
        key %k "1 b1/7 n d"
        value %v "1 b1/7 n e"
        multiply %scale
        causal 0 plus %past
        -> out "1 b1 m e" : (types) -> type

The loops run over batches and heads (b), queries (m), keys (n), the head size (d) and V's (e).
Each input is a word, perhaps an operand, and its layout. They apply in the order written.
"""

import re
from dataclasses import dataclass, fields
from enum import StrEnum, auto
from typing import Any, NamedTuple

from attnladder.reference.core.config import Config, Product
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.dialects.fused.layouts import Layout, Loops
from attnladder.reference.ir.errors import Invalid
from attnladder.reference.ir.text import forms
from attnladder.reference.ir.text.parser import Parser
from attnladder.reference.ir.text.printer import Printer

ATTENTION = "attnladder.attention"
BATCH, QUERIES, KEYS, DIM, V_DIM = LETTERS = "b", "m", "n", "d", "e"
LOOPS, INPUTS, RESULTS = "loops", "inputs", "results"  # its attributes, with these three:
CONFIG = "config"  # a `Config`, as nested dictionaries
LOG_BASE, MAX_OFFSET = "log_base_factor", "max_offset"  # row_max is max * factor + offset


class Kind(StrEnum):
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    MULTIPLY = auto()  # the scores, by one number or by one for each head
    DIVIDE = auto()
    TANH = auto()
    ADD = auto()  # a bias
    SUBTRACT = auto()
    KEEP = auto()  # a dense mask: the keys where it is not zero
    HIDE = auto()
    KEEP_IF_ODD = auto()  # IREE's integer mask, where only the lowest bit counts
    CAUSAL = auto()  # keeps j <= i + offset
    WINDOW = auto()  # keeps j >= i + offset
    KV_LEN = auto()  # keeps j < offset
    PLUS = auto()  # a run-time part of the offset before it
    MINUS = auto()
    FILL = auto()  # the mask before it gives hidden keys this score, and not -inf
    PENALTY = auto()  # or adds this to their scores
    SINK = auto()  # one more logit for each head, which has no row of V
    OUT = auto()  # as an input it is IREE's `outs`, which must have the result's sizes
    LSE = auto()
    ACC = auto()  # the online softmax's state: as inputs, that of earlier keys
    ROW_MAX = auto()
    ROW_SUM = auto()


MATRICES = (Kind.QUERY, Kind.KEY, Kind.VALUE)
SCALINGS = (Kind.MULTIPLY, Kind.DIVIDE)
BIASES = (Kind.ADD, Kind.SUBTRACT)
EDGES = (Kind.CAUSAL, Kind.WINDOW, Kind.KV_LEN)
MASKS = (Kind.KEEP, Kind.HIDE, Kind.KEEP_IF_ODD, *EDGES)
TERMS = (Kind.PLUS, Kind.MINUS)
FINITE = (Kind.FILL, Kind.PENALTY)
STATE = (Kind.ACC, Kind.ROW_MAX, Kind.ROW_SUM)
WITHOUT_OPERAND = (Kind.TANH, *EDGES)

# The letters of the loops behind a tensor's leading axes, its rows and its columns.
MATRIX_LOOPS = {
    **dict.fromkeys(Kind, (BATCH, QUERIES, KEYS)),
    **dict.fromkeys((Kind.TANH, Kind.PENALTY), ("", "", "")),
    **dict.fromkeys((*SCALINGS, *TERMS, Kind.SINK), (BATCH, "", "")),
    **dict.fromkeys((Kind.LSE, *STATE), (BATCH, QUERIES, "")),
    **dict.fromkeys((Kind.OUT, Kind.ACC), (BATCH, QUERIES, V_DIM)),
    Kind.QUERY: (BATCH, QUERIES, DIM),
    Kind.KEY: (BATCH, KEYS, DIM),
    Kind.VALUE: (BATCH, KEYS, V_DIM),
}


class Clause(NamedTuple):
    """An input or a result."""

    kind: Kind
    value: Value | None = None
    layout: Layout = ()
    offset: int = 0


@dataclass(frozen=True)
class Spec:
    loops: Loops
    inputs: list[Clause]
    results: list[Clause]


def groups(loops: Loops, kind: Kind) -> list[list[str]]:
    return [[loop for loop in loops if loop[0] == letter] for letter in MATRIX_LOOPS[kind]]


def attributes(spec: Spec) -> dict[str, Any]:
    def words(clause: Clause) -> list[str | int]:
        if clause.kind in EDGES:
            return [clause.kind.value, clause.offset]
        text = layouts.to_text(clause.layout, spec.loops)
        return [clause.kind.value, *([text] if any(clause.layout) else [])]

    sizes = (f"{loop}={'?' if size is None else size}" for loop, size in spec.loops.items())
    inputs, results = (list(map(words, clauses)) for clauses in (spec.inputs, spec.results))
    return {LOOPS: " ".join(sizes), INPUTS: inputs, RESULTS: results}


def read(op: Op) -> Spec:
    loops: dict[str, int | None] = {}
    for word in str(op.attribute(LOOPS)).split():
        found = re.fullmatch(rf"([{''.join(LETTERS)}]\d{{0,2}})=(\?|\d{{1,18}})", word)
        if not found or found[1] in loops:
            raise Invalid(f"`{word[:40]}` must name a new loop and its length, as in m=4 or n=?")
        loops[found[1]] = None if found[2] == "?" else int(found[2])
    return Spec(
        loops, _clauses(op, INPUTS, op.operands, loops), _clauses(op, RESULTS, op.results, loops)
    )


def _clauses(op: Op, name: str, values: list[Value], loops: Loops) -> list[Clause]:
    listed, left, clauses = op.attribute(name), values[::-1], []
    for words in listed if isinstance(listed, list) else [listed]:
        match words:
            case [Kind.TANH]:
                clauses.append(Clause(Kind.TANH))
            case [kind, int(offset)] if kind in EDGES and abs(offset) < 2**62:
                clauses.append(Clause(Kind(kind), offset=offset))
            case [kind, *text] if left and kind in list(Kind) and kind not in WITHOUT_OPERAND:
                value = left.pop()
                layout = layouts.from_text(" ".join(map(str, text)), loops)
                clauses.append(Clause(Kind(kind), value, layout or ((),) * len(value.type.shape)))
            case _:
                raise Invalid(f"{str(words)[:60]} cannot be one of its {name}")
    if left:
        raise Invalid(f"its `{name}` do not say what {left[-1].name} is")
    return clauses


def config(op: Op) -> Config:
    products = _settings(op.attributes.get(CONFIG, {}), Config)
    return Config(**{name: Product(**_settings(each, Product)) for name, each in products.items()})


def _settings(stated: Any, record: Any) -> dict[str, Any]:
    """`stated`, once it is known to be a dictionary of some of the record's fields."""
    names = [field.name for field in fields(record)]
    if not isinstance(stated, dict) or not stated.keys() <= set(names):
        raise Invalid(f"its `{CONFIG}` is not a Config: expected any of {', '.join(names)}")
    if not isinstance(stated.get("instruction", ""), str):
        raise Invalid(f"its `{CONFIG}` is not a Config: an instruction's name is a string")
    return stated


def config_attribute(settings: Config) -> dict[str, Any]:
    return {
        name: {key: value for key, value in vars(product).items() if value is not None}
        for name, product in vars(settings).items()
    }


def parse(parser: Parser, op: Op) -> None:
    def clauses() -> list[list[Any]]:
        found: list[list[Any]] = []
        while parser.at(*Kind):
            found.append([parser.take().text])
            if parser.token.text.startswith("%"):
                op.operands.append(parser.operand())
            if found[-1][0] in EDGES or parser.token.text.startswith('"'):
                found[-1].append(parser.integer() if found[-1][0] in EDGES else parser.string())
        return found

    op.attributes[LOOPS] = parser.string()
    op.attributes[INPUTS] = clauses()
    if not parser.accept("->"):
        raise parser.expected("an input such as `query` or `causal`, or '->'")
    op.attributes[RESULTS] = clauses()
    op.attributes |= parser.dictionary()
    parser.expect(":")
    forms.functional_type(parser, op)


def write(printer: Printer, op: Op) -> list[str]:
    operands = map(printer.name, op.operands)

    def spell(kind: str, *details: str | int, operand: bool = False) -> str:
        name = [next(operands)] if operand and kind not in WITHOUT_OPERAND else []
        return " ".join(
            [kind, *name, *(f'"{x}"' if isinstance(x, str) else str(x) for x in details)]
        )

    inputs = [
        ("" if words[0] in TERMS + FINITE else "\n") + spell(*words, operand=True)
        for words in op.attributes[INPUTS]
    ]
    results = " ".join(spell(*words) for words in op.attributes[RESULTS])
    others = printer.dictionary(op, LOOPS, INPUTS, RESULTS)
    loops = printer.attribute(op.attributes[LOOPS])
    return [
        loops,
        *inputs,
        f"\n-> {results}",
        others and f"\n{others}",
        f"\n: {printer.signature(op)}",
    ]
