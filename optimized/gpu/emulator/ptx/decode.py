"""Turning one kernel of a module into ops: names become slots, and calls are inlined."""

import re
from collections import ChainMap
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from attnladder.optimized.gpu.emulator import runtime
from attnladder.optimized.gpu.emulator.ptx import matrices, table
from attnladder.optimized.gpu.emulator.ptx.memory import Address, Memory
from attnladder.optimized.gpu.emulator.ptx.syntax import (
    NAME,
    TYPES,
    Block,
    Function,
    Label,
    Module,
    Statement,
    Type,
    Variable,
    parse_number,
)

MAX_OPS = 1 << 20
MAX_CALL_DEPTH = 16
ABSENT = 0

# Special registers that are constant, or the same as another, when a block is a cluster by itself.
_SAME_AS = {"WARP_SZ": "32", "%smid": "0", "%nsmid": "1", "%nwarpid": "64"}
_SAME_AS |= {"%cluster_ctarank": "0", "%cluster_nctarank": "1"}
for _axis in "xyz":
    _SAME_AS |= {f"%cluster_ctaid.{_axis}": "0", f"%cluster_nctaid.{_axis}": "1"}
    _SAME_AS |= {f"%{n}clusterid.{_axis}": f"%{n}ctaid.{_axis}" for n in ("", "n")}
_CLOCKS = "%clock", "%clock64", "%globaltimer"


@dataclass
class _Registers:
    """One declaration. A register gets its slot when it is first used."""

    variable: Variable
    slots: dict[str, int] = field(default_factory=dict)


@dataclass
class _Target:
    """What a label names: the number of an op, once that is known, or a table of other labels."""

    op: int = -1
    others: list[str] = field(default_factory=list)


_Scope = ChainMap[str, _Registers | _Target | Variable | Address]


class Decoder:
    """The ops of `entry`, with the statement that each came from and the memory that they name."""

    def __init__(self, module: Module, entry: Function) -> None:
        self.module, self.memory = module, Memory(module)
        self.statements: list[Statement] = []
        self.matrices: list[runtime.Matrix] = []
        self.slot_count = 1 + len(table.special_registers())
        self._presets: dict[Address, int] = {}
        self._ops: list[tuple[Any, ...]] = []
        self._lists: list[int] = []
        self._jumps: list[tuple[list[int], int, _Target]] = []  # where each label's op is to go
        self._calls: list[tuple[Function, Statement]] = []
        self._accumulators = _accumulators(module)
        self._statement = Statement(entry.line, "exit", [])
        self._sink = self._new_slot()
        self._globals: _Scope = ChainMap({each.name: each for each in module.variables})
        self._scope = self._globals

        self._inline(entry, [self.memory.parameter(each) for each in entry.parameters])
        self._decode(Statement(self._statement.line, "exit", []))
        for holder, index, target in self._jumps:
            holder[index] = target.op
        self.ops = np.array(self._ops, table.OP)
        self.lists = np.array(self._lists, np.uint32)
        presets = [(slot, base, offset % 2**64) for (base, offset), slot in self._presets.items()]
        self.presets = np.array(presets, table.PRESET)

    def _refuse(self, reason: str) -> NoReturn:
        self.module.refuse(self._statement.line, reason, self._statement.origin)

    def _inline(self, function: Function, places: list[Address]) -> None:
        names = (each.name for each in (*function.results, *function.parameters))
        outer, end = self._scope, _Target()
        self._scope = self._globals.new_child(
            {**dict(zip(names, places, strict=True)), "(end)": end}
        )
        self._block(function.body)
        self._scope, end.op = outer, len(self._ops)

    def _block(self, block: Block) -> None:
        self._scope = self._scope.new_child()
        targets = {}
        for item in block.items:
            if isinstance(item, Label):
                if item.name in targets:
                    self.module.refuse(item.line, f"the label {item.name} is defined twice")
                self._scope[item.name] = targets[item.name] = _Target(others=item.targets)
        for item in block.items:
            if isinstance(item, Statement):
                self._decode(item)
            elif isinstance(item, Block):
                self._block(item)
            elif isinstance(item, Label):
                targets[item.name].op = len(self._ops)
            elif item.space == "reg":
                self._scope[item.name + "<>" * item.is_range] = _Registers(item)
            else:
                self._scope[item.name] = item
        self._scope = self._scope.parents

    def _decode(self, statement: Statement) -> None:
        if self._calls:
            statement = replace(statement, origin=statement.origin + self._calls[-1][1].origin)
        self._statement = statement
        if statement.opcode in ("ret", "ret.uni"):
            self._emit("bra", ["(end)"], guarded=True)
            return
        if statement.opcode in ("call", "call.uni"):
            self._call(statement)
            return
        # A wgmma's accumulator may be copied or accumulated into while it is in flight.
        if self._accumulators and not statement.opcode.startswith(("mov.", "wgmma.")):
            for name in re.findall(NAME, " ".join(statement.operands[1:])):
                if name in self._accumulators:
                    self._emit("(due)", [name], guarded=True)
        self._emit(statement.opcode, statement.operands, guarded=True)

    def _call(self, call: Statement) -> None:
        found = re.fullmatch(
            rf"(?:\(([^()]*)\),)?({NAME})(?:,\(([^()]*)\))?", ",".join(call.operands)
        )
        if not found:
            self._refuse("only a call of a function by its name can be run")
        results, arguments = (re.findall(NAME, found[i] or "") for i in (1, 3))
        function = self.module.functions.get(found[2])
        if not function:
            if f"({found[2]})" not in table.rows():
                self._refuse(f"the function {found[2]} is not defined, and the emulator lacks it")
            self._emit(f"({found[2]})", arguments, guarded=True)
            return
        if len(self._calls) == MAX_CALL_DEPTH or any(function is each for each, _ in self._calls):
            self._refuse(f"the call of {found[2]} is recursive or too deep, which is not modelled")
        if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
            self._refuse(f"{found[2]} is called with the wrong number of results or arguments")
        after = self._scope["(after)"] = _Target()
        self._statement = replace(call, is_guard_negated=not call.is_guard_negated)
        if call.guard:
            self._emit("bra", ["(after)"], guarded=True)
        places = [self._address_of(name) for name in (*results, *arguments)]
        self._calls.append((function, call))
        self._inline(function, places)
        self._calls.pop()
        after.op = len(self._ops)

    def _emit(self, name: str, operands: list[str], *, guarded: bool = False) -> list[int]:
        """Adds an op, and returns the slots of its operands."""
        opcode = table.look_up(name)
        if not opcode.forms:
            self._refuse(f"the instruction {name} is unknown to the emulator")
        form = next((each for each in opcode.forms if self._fits(each.operands, operands)), None)
        if not form:
            self._refuse(f"{name} does not take these operands")
        if len(self._ops) >= MAX_OPS:
            self._refuse(f"with its calls inlined, the kernel has more than {MAX_OPS} instructions")
        constant, types = self._check_lists(name, opcode, form, operands)

        x: list[int] = []
        # A constant has the last type in the name: cvt.f16.f32 converts an f32.
        type = opcode.types[-1] if opcode.types else TYPES["b64"]
        for letter, text in _paired(form.operands, operands):
            self._add_operand(x, letter, text, type)
        x += [ABSENT] * (table.MAX_OPERANDS - len(x))
        statement = self._statement
        if name.startswith("ld."):
            constant = statement.unused_bytes
        guard, skips_if = ABSENT, True
        if guarded and statement.guard:
            guard, skips_if = self._register(statement.guard), statement.is_guard_negated
        self._ops.append(
            (form.run, guard, skips_if, opcode.modifiers, constant, x, table.packed(types))
        )
        self.statements.append(statement)
        return x

    def _fits(self, letters: list[str], operands: list[str]) -> bool:
        if not sum(not letter.endswith("?") for letter in letters) <= len(operands) <= len(letters):
            return False
        for letter, text in _paired(letters, operands):
            if letter == "P":
                registers = self._declaration(text)
                fits = registers is not None and registers.variable.type == "pred"
            elif letter in "mt":
                fits = text.startswith("[") and ("{" in text) == (letter == "t")
            elif letter in "DA":
                fits = text.startswith("{")
            elif letter in "WV":
                fits = not text.startswith("[")
            else:
                # Triton may put a single register in braces.
                fits = not re.match(r"\[|\{.*,", text, re.DOTALL) and (
                    "|" not in text or letter == "p"
                )
            if not fits:
                return False
        return True

    def _check_lists(
        self, name: str, opcode: table.Opcode, form: table.Form, operands: list[str]
    ) -> tuple[int, list[Type]]:
        """Holds each list to its length. Returns the op's constant and its types."""
        lengths = [
            len(_items(text.partition(",")[2] if letter == "t" else text))
            for letter, text in _paired(form.operands, operands)
            if letter in "DAWVt"
        ]
        constant, types = form.constant, opcode.types
        if matrices.is_matrix_instruction(opcode.words):
            if not (use := matrices.use_of(name)):
                self._refuse(f"the instruction {name} is unknown to the emulator, in this shape")
            if use.matrix not in self.matrices:
                self.matrices.append(use.matrix)
            constant, types = self.matrices.index(use.matrix), [TYPES[each] for each in use.types]
            wanted = use.registers[: len(lengths)]
        elif "tensor" in opcode.words:
            wanted = [int(word[0]) for word in opcode.words if re.fullmatch(r"\dd", word)]
        elif opcode.words[0] == "mov" and lengths:
            wanted = [4 if lengths == [4] and types[0].bits > 16 else 2]
        else:
            wanted = [opcode.vector] * len(lengths)
        if lengths != wanted:
            self._refuse(f"{name} takes lists of {wanted} registers, and has {lengths}")
        return constant, types

    def _add_operand(self, x: list[int], letter: str, text: str, type: Type) -> None:
        if letter == "d":
            x.append(self._destination(_items(text)[0]))
        elif letter in "aP":
            x.append(self._source(_items(text)[0], type))
        elif letter == "p":
            first, _, second = text.partition("|")
            x += self._destination(first.strip()), self._destination(second.strip() or "_")
        elif letter in "DW":
            x.append(self._new_list([self._destination(each) for each in _items(text)]))
        elif letter in "AV":
            x.append(self._new_list([self._source(each, type) for each in _items(text)]))
        elif letter == "m":
            x += self._base_and_offset(text[1:-1].strip())
        elif letter == "t":
            tensor_map, _, coordinates = text[1:-1].partition(",")
            x.append(self._source(tensor_map.strip(), TYPES["b64"]))
            self._add_operand(x, "A", coordinates, TYPES["s32"])
        elif letter == "l":
            self._jumps.append((x, len(x), self._target(text)))
            x.append(0)
        else:
            targets = [self._target(each) for each in self._target(text).others]
            x.append(start := self._new_list([0] * len(targets)))
            self._jumps += [(self._lists, i, each) for i, each in enumerate(targets, start + 1)]

    def _new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def _new_list(self, slots: list[int]) -> int:
        self._lists += [len(slots), *slots]
        return len(self._lists) - len(slots) - 1

    def _preset(self, value: Address) -> int:
        if value not in self._presets:
            self._presets[value] = self._new_slot()
        return self._presets[value]

    def _target(self, name: str) -> _Target:
        if not isinstance(target := self._scope.get(name), _Target):
            self._refuse(f"there is no label `{name[:40]}`")
        return target

    def _declaration(self, name: str) -> _Registers | None:
        stem = name.rstrip("0123456789")
        number = name[len(stem) :]
        for names in self._scope.maps:
            if isinstance(found := names.get(name), _Registers):
                return found
            found = names.get(f"{stem}<>")
            if (
                isinstance(found, _Registers)
                and 0 < len(number) < 10
                and int(number) < found.variable.count
            ):
                return found
        return None

    def _register(self, name: str) -> int:
        if not (registers := self._declaration(name)):
            self._refuse(f"expected a register that is declared, and found `{name[:40]}`")
        if name not in registers.slots:
            registers.slots[name] = self._new_slot()
        return registers.slots[name]

    def _destination(self, name: str) -> int:
        return self._sink if name == "_" else self._register(name)

    def _source(self, text: str, type: Type) -> int:
        if self._declaration(text):
            return self._register(text)
        text = _SAME_AS.get(text, text)
        if text in table.special_registers():
            return table.special_registers()[text]
        if text in _CLOCKS or text.startswith("!"):
            # An op before this one computes it.
            self._scope["(value)"] = _Registers(Variable(0, "(value)", "reg", "b64"))
            if text in _CLOCKS:
                return self._emit("(clock)", ["(value)"])[0]
            return self._emit("not.pred", ["(value)", text.lstrip("! ")])[0]
        if (bits := parse_number(text.strip("()"), type)) is not None:
            return self._preset(Address(table.NUMBER, bits))
        name, offset = self._name_and_offset(text)
        base, start = self._address_of(name)
        return self._preset(Address(base, start + offset))

    def _name_and_offset(self, text: str) -> tuple[str, int]:
        found = re.fullmatch(rf"({NAME}|\w+)\s*([-+].*)?", text, re.DOTALL)
        offset = found and parse_number(found[2] or "0", TYPES["s64"])
        if not found or offset is None:
            self._refuse(f"expected a register, a constant or a variable, and found `{text[:40]}`")
        return found[1], offset

    def _base_and_offset(self, text: str) -> list[int]:
        name, offset = self._name_and_offset(text)
        return [self._source(name, TYPES["b64"]), self._preset(Address(table.NUMBER, offset))]

    def _address_of(self, name: str) -> Address:
        found = self._scope.get(name)
        if isinstance(found, Address):
            return found
        if not isinstance(found, Variable):
            self._refuse(f"`{name[:40]}` is not declared, or is unknown to the emulator")
        return self.memory.address_of(found)


def _paired(letters: list[str], operands: list[str]) -> list[tuple[str, str]]:
    """Each operand with its row's letter for it. machine.h says what the letters mean."""
    return [(letter.rstrip("?"), text) for letter, text in zip(letters, operands, strict=False)]


def _items(text: str) -> list[str]:
    return [each.strip() for each in text.strip("{}[] \t\n").split(",")]


def _accumulators(module: Module) -> set[str]:
    """The registers that a wgmma writes, and those that get copies of them."""
    written: list[str] = []
    copies: dict[str, list[str]] = {}
    for each in module.statements:
        if each.opcode.startswith("wgmma.mma_async") and each.operands:
            written += _items(each.operands[0])
        elif each.opcode.startswith("mov.") and len(each.operands) == 2:
            copies.setdefault(each.operands[1], []).append(each.operands[0])
    for name in written:
        written += copies.pop(name, [])
    return set(written)
