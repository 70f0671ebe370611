"""From a function of IREE's dumps, which meets memory, to one on plain tensors.

What it imports or reads from a binding is an argument, and what it exports or writes is a result.
A size that the host would pass along with a tensor is taken from the tensor.
"""

import re
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.ir.core.attributes import Constant
from attnladder.reference.ir.core.ssa import Block, Function, Op, Value, remove_unused
from attnladder.reference.ir.core.types import Type
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.dialects.iree import hal
from attnladder.reference.ir.dialects.upstream import slices
from attnladder.reference.ir.errors import Invalid, IRError, Unsupported, UnsupportedIR
from attnladder.reference.ir.modules.function_parser import ARGUMENT_ATTRIBUTES, RESULT_ATTRIBUTES
from attnladder.reference.ir.ops import indices
from attnladder.reference.ir.text.attribute_parser import AttributeParser

_BINDING = re.compile(r"!\w+\.dispatch\.tensor<\s*(readonly|writeonly|readwrite)\s*:\s*(.*)>")
_MEMREF = re.compile(r"memref<([^,<>]*)")


@dataclass(eq=False)
class _Binding:
    type: Type
    sizes: list[Value]  # one for each `?`
    argument: Value | None  # None if it is only written
    written: Value | None = None


def on_tensors(function: Function) -> Function:
    if not any(op.name in hal.OPS for op in function.body.walk()):
        return function
    body = _Unwrapper(function).body()
    # `iree.abi.model` and its like describe the fences and views that are now gone.
    stale = (ARGUMENT_ATTRIBUTES, RESULT_ATTRIBUTES, "iree.abi.", "iree.reflection")
    attributes = {name: x for name, x in function.attributes.items() if not name.startswith(stale)}
    return replace(function, body=body, attributes=attributes)


def _held_by(binding: Value) -> Type:
    if found := _BINDING.fullmatch(binding.type.text):
        text = found[2]
    elif found := _MEMREF.match(binding.type.text):  # its layout changes no element
        text = f"tensor<{found[1]}>"
    else:
        raise Unsupported(f"a binding must hold a tensor; {binding.name} is {binding.type}")
    try:
        type = AttributeParser(text, "").type()
    except IRError as error:
        raise Invalid(f"in the type of {binding.name}: {error.reason}") from None
    indices.require_tensors(Value(type))
    return type


def _loaded_memrefs(body: Block) -> set[Value]:
    """A memref's type does not say whether it is read."""
    loaded = set()
    for op in reversed(body.ops):
        if op.name == hal.LOAD_ALL or (op.name in hal.SAME_MEMORY and op.result in loaded):
            loaded.add(op.operands[0])
    return loaded


class _Unwrapper:
    def __init__(self, function: Function) -> None:
        self._old, self._loaded = function.body, _loaded_memrefs(function.body)
        self._location = function.location  # of the op in hand
        self._ops: list[Op] = []
        self._measures: list[Op] = []  # of arguments, which can stand first of all
        self._same: dict[Value, Value] = {}
        self._tensors: dict[Value, Value] = {}  # the argument in place of a view or a binding
        self._scalars: list[Value] = []
        self._bindings: dict[Value, _Binding] = {}

    def body(self) -> Block:
        for op in self._old.ops:  # first, because a view is measured before it is imported
            if op.name in hal.IMPORTS and op.operands[0].producer is None:
                argument = Value(op.result.type, op.operands[0].name)
                self._tensors.setdefault(op.operands[0], argument)
        read = {value for op in self._old.walk() for value in op.operands}
        self._replace_each(
            [op for op in self._old.ops if op.name not in hal.BINDINGS or op.result in read]
        )
        body = Block([], self._measures + self._ops)
        for op in body.walk():
            op.operands = [self._current(value) for value in op.operands]
        bindings = dict.fromkeys(self._bindings.values())
        body.yielded.extend(self._current(each.written) for each in bindings if each.written)
        remove_unused(body)
        needed = {value for op in body.ops for value in op.values_read()} | set(self._tensors)
        sources = dict.fromkeys([*self._old.arguments, *self._tensors, *self._scalars])
        body.arguments = [self._tensors.get(each, each) for each in sources if each in needed]
        return body

    def _current(self, value: Value) -> Value:
        while value in self._same:
            value = self._same[value]
        return value

    def _replace_each(self, ops: list[Op]) -> None:
        for op in ops:
            self._location = op.location
            try:
                self._replace(op)
            except IRError:
                raise
            except Unsupported as error:
                raise UnsupportedIR(op.location, f"{op.name}: {error}") from None
            except AttnladderError as error:
                raise op.error(str(error)) from None

    def _replace(self, op: Op) -> None:
        if op.name not in hal.OPS:
            if inner := next((each for each in op.walk() if each.name in hal.OPS), None):
                raise Unsupported(f"it holds {inner.name}, which is supported only outside loops")
            for operand in map(self._current, op.values_read()):
                if operand in self._bindings:
                    raise Unsupported(
                        f"{operand.name} is memory, which can only be loaded or stored"
                    )
            self._ops.append(op)
        elif op.name == hal.CONSTANT:
            op.result.producer = None
            self._scalars.append(op.result)
        elif op.name in (*hal.IMPORTS, hal.DIM):
            tensor = self._tensors.get(op.operands[0]) or self._current(op.operands[0])
            if not tensor.type.is_tensor:
                raise Unsupported(f"{op.operands[0].name} must be an argument that is imported")
            is_dim = op.name == hal.DIM
            self._equate(op.result, self._size(tensor, op.integer("index")) if is_dim else tensor)
        elif op.name in (*hal.BINDINGS, hal.TIE_SHAPE):
            binding = self._binding(op.operands[0] if op.name == hal.TIE_SHAPE else op.result)
            self._bindings[op.result] = binding
            self._tie(binding, op.operands)
        elif op.name in hal.SAME_MEMORY:
            self._bindings[op.result] = self._binding(op.operands[0])
        elif op.name == hal.WORKGROUPS:
            self._inline(op)
        elif op.name == hal.LOAD_ALL:
            self._equate(op.result, self._contents(self._binding(op.operands[0])))
        elif op.name == hal.STORE_ALL:
            self._binding(op.operands[1]).written = op.operands[0]
        elif op.name in hal.LOADS:
            self._equate(op.result, self._access(op, self._binding(op.operands[0]), op.result))
        elif op.name in hal.STORES:
            binding = self._binding(op.operands[1])
            binding.written = self._access(op, binding, op.operands[0])
        elif op.name in hal.EXPORTS:
            self._same[op.result] = op.operands[0]
        else:  # a barrier or a hint
            for result, operand in zip(op.results, op.operands[: len(op.results)], strict=True):
                self._equate(result, operand)

    def _equate(self, old: Value, new: Value) -> None:
        if not old.type.holds_same_values(new.type):
            raise Invalid(f"{old.name} is {old.type}, but it stands for a {new.type}")
        self._same[old] = new

    def _binding(self, value: Value) -> _Binding:
        if value not in self._bindings:
            type, found = _held_by(value), _BINDING.fullmatch(value.type.text)
            if found[1] != "writeonly" if found else value in self._loaded:
                self._tensors[value] = Value(type, value.name)
            self._bindings[value] = _Binding(type, [], self._tensors.get(value))
        return self._bindings[value]

    def _inline(self, op: Op) -> None:
        """The body of a dispatch that is not yet a function. Its bindings hold its tensors."""
        body, (arguments, all_sizes) = op.regions[0], hal.arguments_and_sizes(op)
        dynamic = iter(all_sizes)
        sizes = [list(islice(dynamic, x.type.shape.count(None))) for x in arguments + op.results]
        outer, self._bindings = self._bindings, {}
        for inner, argument, own in zip(body.arguments, arguments, sizes, strict=False):
            if argument.type.is_tensor:
                self._bindings[inner] = _Binding(_held_by(inner), own, None, argument)
                self._equate(Value(_held_by(inner), inner.name), argument)
            else:
                self._equate(inner, argument)
        new, outs = iter(body.arguments[len(arguments) :]), []
        for tied, own in zip(hal.overwritten(op), sizes[len(arguments) :], strict=True):
            outs.append(body.arguments[tied] if tied >= 0 else next(new))
            self._bindings.setdefault(outs[-1], _Binding(_held_by(outs[-1]), own, None))
        self._replace_each(body.ops[:-1])
        for result, out in zip(op.results, outs, strict=True):
            self._equate(result, self._contents(self._bindings[out]))
        self._bindings = outer

    def _tie(self, binding: _Binding, operands: list[Value]) -> None:
        """The last of `operands` are the binding's sizes."""
        axes = [axis for axis, size in enumerate(binding.type.shape) if size is None]
        binding.sizes = operands[len(operands) - len(axes) :]
        indices.require_sizes(binding.type, binding.sizes)
        for axis, size in zip(axes, map(self._current, binding.sizes), strict=True):
            known = size.producer and size.producer.name in ("arith.constant", "tensor.dim")
            if binding.argument and not known:
                self._same[size] = self._size(binding.argument, axis)

    def _size(self, argument: Value, axis: int) -> Value:
        if axis >= len(argument.type.shape):
            raise Invalid(f"{argument.type} has no axis {axis}")
        value = Constant(np.broadcast_to(np.int64(axis), ()), indices.INDEX)
        number = self._new("arith.constant", [], Value(indices.INDEX, f"%c{axis}"))
        number.attributes["value"] = value
        dim = self._new("tensor.dim", [argument, number.result], Value(indices.INDEX, "%size"))
        self._measures += [number, dim]
        return dim.result

    def _access(self, op: Op, binding: _Binding, part: Value) -> Value:
        """For a load the tensor that it reads, and for a store all that the binding then holds."""
        indices.require_sizes(binding.type, binding.sizes)
        dynamic = op.operands[len(op.operands) - indices.dynamic_count(op, *slices.LISTS) :]
        lists = indices.mixed_lists(op, slices.LISTS, list(map(self._current, dynamic)))
        sizes = indices.sized(binding.type, list(map(self._current, binding.sizes)))
        is_whole = lists == [[0] * len(sizes), sizes, [1] * len(sizes)]
        is_whole &= part.type.holds_same_values(binding.type)
        if is_whole and op.name in hal.STORES:
            return part
        contents = self._contents(binding)
        if is_whole:
            return contents
        if op.name in hal.LOADS:
            new = self._new(slices.EXTRACT, [contents], part)
        else:
            new = self._new(slices.INSERT, [part, contents], contents)
        slices.set_slice(new, *lists)
        OPS[new.name].check(new)
        self._ops.append(new)
        return new.result

    def _contents(self, binding: _Binding) -> Value:
        if contents := binding.written or binding.argument:
            return contents
        self._ops.append(self._new("tensor.empty", binding.sizes, Value(binding.type)))
        return self._ops[-1].result

    def _new(self, name: str, operands: list[Value], like: Value) -> Op:
        op = Op(name, self._location, list(operands))
        op.add_result(like.type).name = like.name
        return op
