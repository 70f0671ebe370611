"""Parsing PTX into variables, functions and statements. What a statement means is not said here."""

import bisect
import ctypes
import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from attnladder.optimized.gpu.emulator.build import CompileError

PTX_FILE = "kernel.ptx"
MAX_TEXT = 64 << 20
MAX_DEPTH = 50

NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT_OR_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"|//.*|/\*(?s:.*?)(?:\*/|\Z)')
_ITEM = re.compile(
    rf"""\s*+(?:
      (?P<brace>[{{}}])
    | (?P<label>{NAME})\s*+:(?!:)
    | (?P<directive>\.(?:loc|file|version|target|address_size)\b.*)
    | (?P<section>\.section\b[^{{}};]*+\{{[^}}]*+\}})
    | (?P<function>(?:\.(?:visible|weak|extern)\s++)*+\.(?:entry|func)\b
                   (?:[^{{;.]|\.pragma[^;]*+;|\.)*+[{{;])
    | (?P<statement>(?:"[^"\n]*+"|[^;])*+);
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(rf"(?:@\s*(!?)\s*({NAME})\s+)?([a-z][\w.:]*+)\s*+(.*)", re.DOTALL)
_OPERAND = re.compile(
    r"\s*+(\[[^\[\]]*+\]|\{[^{}]*+\}|\([^()]*+\)|[^,\[\]{}]++)\s*+(?:,(?!\s*\Z)|\Z)"
)
_FUNCTION = re.compile(
    rf"[^(]*?\.(entry|func)\s*+(?:\(([^()]*)\))?\s*+({NAME})\s*+(?:\(([^()]*)\))?([^()]*)[{{;]"
)
_VARIABLE = re.compile(rf"({NAME})\s*(?:<\s*(\d{{1,9}})\s*>)?\s*((?:\[\s*\d{{0,9}}\s*\]\s*)*)")
_LIBRARY = re.compile(
    r"/nvidia/cu\d+/|/cuda[-.\d]*/(.*/)?include/|^/usr/include/|/triton/language/"
)
_PLACE = r"(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})"


class Type(NamedTuple):
    kind: str  # "b", "u", "s" or "f"
    bits: int
    elements: int = 1
    exponent_bits: int = 0
    mantissa_bits: int = 0

    @property
    def bytes(self) -> int:
        return self.bits * self.elements // 8


_FLOATS = {"e4m3": (8, 4, 3), "e5m2": (8, 5, 2), "f16": (16, 5, 10), "bf16": (16, 8, 7)}
_FLOATS |= {"tf32": (32, 8, 10), "f32": (32, 8, 23), "f64": (64, 11, 52)}
TYPES = {
    "pred": Type("b", 8),
    "b128": Type("b", 128),  # it may be declared, but no instruction takes it
    **{f"{kind}{bits}": Type(kind, bits) for kind in "bus" for bits in (8, 16, 32, 64)},
    **{name: Type("f", bits, 1, *fields) for name, (bits, *fields) in _FLOATS.items()},
    **{f"{name}x2": Type("f", bits, 2, *fields) for name, (bits, *fields) in _FLOATS.items()},
}


# Where a statement came from: a file's number and a line, then each call that led there.
Origin = tuple[tuple[int, int], ...]


@dataclass
class Variable:
    line: int
    name: str
    space: str  # reg, shared, local, param, global or const
    type: str
    count: int = 1  # of an array, and 0 where its size is left open; or the n of %r<n>
    alignment: int = 1
    is_range: bool = False
    is_array: bool = False
    initial: list[str] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return TYPES[self.type].bytes * self.count


@dataclass
class Statement:
    line: int
    opcode: str
    operands: list[str]
    guard: str = ""
    is_guard_negated: bool = False
    origin: Origin = ()
    unused_bytes: int = 0  # of a load that the compiler has widened, a bit for each that it drops


@dataclass
class Label:
    line: int
    name: str
    targets: list[str] = field(default_factory=list)  # if it names a table for `brx.idx`


@dataclass
class Block:
    items: list["Variable | Statement | Label | Block"] = field(default_factory=list)


@dataclass
class Function:
    line: int
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    limits: dict[str, tuple[int, ...]]  # such as maxntid
    body: Block


class Module:
    """A whole text of PTX. What is malformed raises `CompileError`, with its line."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEXT:
            raise CompileError(f"the PTX has {len(text)} characters; the most is {MAX_TEXT}")
        text = text.removeprefix("\ufeff").rstrip("\0")  # NVRTC ends its output with a zero
        self.lines = text.split("\n")
        self.target = ""
        self.files: dict[int, str] = {}
        self.variables: list[Variable] = []
        self.functions: dict[str, Function] = {}
        self.statements: list[Statement] = []  # of every function
        self._origin: Origin = ()
        self._unused_bytes = 0  # of the next statement
        self._origins: dict[tuple[str, ...], Origin] = {}
        self._open: list[Block] = []
        self._parse(_COMMENT_OR_STRING.sub(_without_comment, text).rstrip())

    def users_place(self, origin: Origin) -> tuple[str, int] | None:
        """The innermost file and line that is not a library's."""
        places = [(self.files[file], line) for file, line in origin if line and file in self.files]
        own = (place for place in places if not _LIBRARY.search(place[0]))
        return next(own, places[-1] if places else None)

    def refuse(self, line: int, reason: str, origin: Origin = ()) -> NoReturn:
        message = f"{PTX_FILE}:{line}: {reason}\n  {' '.join(self.lines[line - 1].split())[:200]}"
        if place := self.users_place(origin):
            message += f"\n  from {place[0]}:{place[1]}"
        raise CompileError(message)

    def _parse(self, text: str) -> None:
        newlines = [match.start() for match in re.finditer("\n", text)]
        position = 0
        while position < len(text):
            item = _ITEM.match(text, position)
            if not item or not item.lastgroup:
                start = len(text) - len(text[position:].lstrip())
                self.refuse(bisect.bisect(newlines, start) + 1, "expected a `;` to end this")
            line = bisect.bisect(newlines, item.start(item.lastgroup) - 1) + 1
            self._take(item.lastgroup, item[item.lastgroup].strip(), line)
            position = item.end()
        if self._open:
            self.refuse(len(newlines) + 1, "the text ends inside a function; expected a `}`")
        if not self.target:
            self.refuse(1, "this is not PTX, since it has no .target")

    def _take(self, kind: str, text: str, line: int) -> None:
        if kind == "directive":
            self._directive(text, line)
        elif kind == "function":
            self._function(text, line)
        elif found := re.match(r'\.pragma\s+"used_bytes_mask (0x[\da-fA-F]+|\d{1,10})"', text):
            self._unused_bytes = ~int(found[1], 16 if "x" in found[1] else 10)
        elif kind == "section" or not text or text.startswith((".pragma", ".callprototype")):
            pass
        elif text.startswith(".") and not text.startswith(".branchtargets"):
            declared = self._open[-1].items if self._open else self.variables
            declared.extend(self._variables(text, line))
        elif not self._open:
            self.refuse(line, "expected a function or a variable")
        elif kind == "label":
            self._open[-1].items.append(Label(line, text))
        elif text == "{":
            if len(self._open) == MAX_DEPTH:
                self.refuse(line, f"braces are nested more than {MAX_DEPTH} deep")
            self._open[-1].items.append(inner := Block())
            self._open.append(inner)
        elif text == "}":
            self._open.pop()
        else:
            self._statement(text, line)

    def _directive(self, text: str, line: int) -> None:
        if found := re.match(rf"\.loc\s+{_PLACE}(?:.*inlined_at\s+{_PLACE})?", text):
            own, caller = found.groups()[:3], found.groups()[3:]
            callers = ((int(caller[0]), int(caller[1])),) if caller[0] else ()
            self._origin = ((int(own[0]), int(own[1])), *self._origins.get(caller, callers)[:99])
            self._origins[own] = self._origin
        elif found := re.match(r'\.file\s+(\d{1,9})\s+"(.*?)"', text):
            self.files[int(found[1])] = found[2]
        elif found := re.match(r"\.target\s+(sm_\d{2,3}[a-z]?)\b", text):
            self.target = found[1]
        elif not re.fullmatch(r"\.version\s+\d+\.\d+|\.address_size\s+64", text):
            self.refuse(line, "this directive is malformed, or is not for 64-bit addresses")

    def _function(self, text: str, line: int) -> None:
        found = _FUNCTION.fullmatch(text)
        if not found or self._open:
            self.refuse(
                line, "expected a `}` first" if found else "this function's head is malformed"
            )
        if text.endswith(";"):  # it is only declared
            return
        results, parameters = (
            [each for part in listed.split(",") for each in self._variables(part, line)]
            if listed and listed.strip()
            else []
            for listed in (found[2], found[4])
        )
        limits = {
            name: tuple(map(int, re.findall(r"\d{1,9}", sizes)))
            for name, sizes in re.findall(r"\.(\w+)([\s\d,]*)", found[5])
        }
        self._open.append(Block())
        self._origin = ()
        self.functions[found[3]] = Function(
            line, found[3], found[1] == "entry", results, parameters, limits, self._open[0]
        )

    def _variables(self, text: str, line: int) -> list[Variable]:
        text, _, initial = text.partition("=")
        head = re.match(r"\s*((?:\.align\s+\d{1,6}\s*|\.attribute\(\.\w+\)\s*|\.\w+\s*)*)", text)
        assert head  # it can match nothing
        words = re.findall(r"\.(\w+)", head[1])
        spaces = [w for w in words if w in ("reg", "shared", "local", "param", "global", "const")]
        types = [word for word in words if word in TYPES]
        if not spaces or len(types) != 1 or {"v2", "v4", "v8"} & set(words):
            self.refuse(line, "expected a variable, with a state space and one scalar type")
        # In `.param .u64 .ptr .align 1`, the alignment is that of what it points to.
        stated = re.search(r"\.align\s+(\d+)", head[1].partition(".ptr")[0])
        alignment = max(int(stated[1]) if stated else 1, TYPES[types[0]].bytes)
        values = re.findall(r"[^\s{},]+", initial)
        variables = []
        for part in text[head.end() :].split(","):
            if not (found := _VARIABLE.fullmatch(part.strip())):
                self.refuse(line, f"expected a variable's name, and found `{part.strip()[:40]}`")
            count = int(found[2] or 1)
            for size in re.findall(r"\[\s*(\d*)", found[3]):
                count *= int(size or len(values))
            is_range, is_array = bool(found[2]), bool(found[3])
            variables.append(
                Variable(
                    line,
                    found[1],
                    spaces[0],
                    types[0],
                    count,
                    alignment,
                    is_range,
                    is_array,
                    values,
                )
            )
        return variables

    def _statement(self, text: str, line: int) -> None:
        items = self._open[-1].items
        if text.startswith(".branchtargets") and items and isinstance(items[-1], Label):
            items[-1].targets = re.findall(NAME, text.removeprefix(".branchtargets"))
            return
        if not (found := _INSTRUCTION.fullmatch(text)):
            self.refuse(line, "expected an instruction")
        operands, position = [], found.start(4)
        while position < len(text):
            if not (operand := _OPERAND.match(text, position)):
                self.refuse(line, f"the operands of {found[3]} are malformed, or a `;` is missing")
            operands.append(operand[1].strip())
            position = operand.end()
        statement = Statement(line, found[3], operands, found[2], bool(found[1]), self._origin)
        statement.unused_bytes, self._unused_bytes = self._unused_bytes, 0
        items.append(statement)
        self.statements.append(statement)


def _without_comment(match: re.Match[str]) -> str:
    return match[0] if match[0].startswith('"') else " " + "\n" * match[0].count("\n")


def parse_number(text: str, type: Type) -> int | None:
    """The bits of a constant in an instruction of `type`, or None if `text` is no constant."""
    if found := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", text):
        if type.kind != "f" or (type.bits == 64) == bool(found[2]):
            return int(text[2:], 16)
        return _float_bits(
            struct.unpack(">f" if found[1] else ">d", bytes.fromhex(text[2:]))[0], type
        )
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", text):
        return _float_bits(float(text), type)
    total = 0
    # Inline assembly may leave sums and products for the assembler, as in [%r1 + 2 * 16].
    for term in (
        re.sub(r"\s*-\s*", "+-", text)
        .replace("+ +", "+")
        .replace("++", "+")
        .removeprefix("+")
        .split("+")
    ):
        product = 1
        for factor in term.split("*"):
            found = re.fullmatch(
                r"\s*(-?)(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?\s*",
                factor,
            )
            if not found:
                return None
            product *= int(found[1] + found[2], 8 if re.fullmatch(r"0\d+", found[2]) else 0)
        total += product
    return total % 2**64


def _float_bits(value: float, type: Type) -> int:
    if type.bits == 64:
        return int.from_bytes(struct.pack("<d", value), "little")
    return int.from_bytes(bytes(ctypes.c_float(value)), "little")
