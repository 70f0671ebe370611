"""`fuse-broadcast`: a broadcast or a transpose goes into the attention op's indexing maps.

A map that leaves a loop out reads the same elements all along it, so the copy is never made.

    K in FP8 -> extf -> broadcast -> collapse_shape -> attention        as written
    K in FP8 -> extf -> attention, with a map that skips the repeats    into=attention
    K in FP8 -> extf and broadcast -> collapse_shape -> attention       into=producer

The last is what fusing each op into its producer gives. It also saves an op, but it widens every
repeat of K and stores them all.
"""

from dataclasses import replace
from itertools import takewhile

from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.iree.lowering_config import counts_loops
from attnladder.reference.ir.dialects.shared.constants import known_integer
from attnladder.reference.ir.dialects.upstream.reshapes import reassociation
from attnladder.reference.ir.passes.copies import Copy, steps_back
from attnladder.reference.ir.passes.iree_parts import Attention
from attnladder.reference.ir.passes.splitting import Split
from attnladder.reference.ir.rewriting.builder import DIM, Builder, Indexed, element_type
from attnladder.reference.ir.rewriting.rules import Obstacle
from attnladder.reference.ir.rewriting.scalar_builder import stem

CHOICES = "attention", "producer"
_INPUTS = "q", "k", "v", "mask"


def fuse_broadcast(builder: Builder, op: Op, *, into: str = "attention") -> list[Value]:
    if op.name == DIM:
        return _size_without_the_copy(builder, op)
    return (_into_attention if into == "attention" else _into_producer)(builder, op)


def _size_without_the_copy(builder: Builder, op: Op) -> list[Value]:
    """A `tensor.dim` of a broadcast would keep it alive."""
    tensor, axis = op.operands[0], known_integer(op.operands[1])
    if not _moves(tensor) or axis is None or axis not in range(len(tensor.type.shape)):
        return op.results
    return [builder.index(builder.size(tensor, axis))]


def _into_attention(builder: Builder, op: Op) -> list[Value]:
    split = unchanged = Split.of(op)
    inputs = {
        name: operand.value
        for name in _INPUTS
        if (operand := getattr(unchanged.attention.operands, name)) and _moves(operand.value)
    }
    if not inputs:
        raise Obstacle(op, "has no broadcast or transpose among its inputs")
    # Splitting a loop reshapes the other inputs, so those that need no split go first.
    for name in sorted(inputs, key=lambda name: isinstance(next(steps_back(inputs[name])), Op)):
        split = _absorbed(builder, op, split, name, inputs[name])
    return op.results if split is unchanged else split.build(builder, op)


def _moves(value: Value) -> list[Copy]:
    return [step for step in steps_back(value) if isinstance(step, Copy) and step.moves]


def _absorbed(builder: Builder, op: Op, split: Split, name: str, written: Value) -> Split:
    """Read one input from as far back as the maps can reach."""
    left, best, trial = _moves(written), split, split
    reason = "a reshape that the maps cannot express stands between it and the attention"
    for step in steps_back(getattr(split.attention.operands, name).value):
        if isinstance(step, Op) and counts_loops(op):
            reason = "it would take a new loop, and the attention's tile sizes count the old ones"
            break
        if isinstance(step, Op):
            trial = trial.through(builder, name, step)
            continue
        loops = getattr(trial.attention.operands, name).loops
        before, trial = trial, trial.with_input(name, step.source(builder, loops))
        if trial.attention.inner_groups != before.attention.inner_groups:
            reason = "without it, the attention's maps would not tell which loop is which"
            break
        if step.moves:
            best, left = trial, left[1:]
        if not left or None in step.axes:
            break
    if left:
        builder.notes.append(str(Obstacle(left[0].op, f"stays: {reason}")))
    if best is split:
        return split
    small = getattr(best.attention.operands, name)
    element, loop_names = element_type(written), best.attention.loop_names
    wide = builder.converted(f"{stem(small.value)}_wide", small, element, loop_names)
    return best.with_input(name, wide)


def _into_producer(builder: Builder, op: Op) -> list[Value]:
    attention = Attention.of(op)
    merged = {
        name: Indexed(value, operand.loops)
        for name in _INPUTS
        if (operand := getattr(attention.operands, name))
        and (value := _widened_and_moved_at_once(builder, operand.value))
    }
    if not merged:
        raise Obstacle(op, "has no input that one op widens and another repeats or transposes")
    operands = attention.operands._replace(**merged)
    return replace(attention, operands=operands).build(builder, *(x.name for x in op.results))


def _widened_and_moved_at_once(builder: Builder, value: Value) -> Value | None:
    steps = list(steps_back(value))
    if steps and isinstance(steps[0], Op):
        merged = _widened_and_moved_at_once(builder, steps[0].operands[0])
        return merged and builder.collapse(merged, list(map(len, reassociation(steps[0]))))

    copies = [step for step in takewhile(_is_plain_copy, steps) if isinstance(step, Copy)]
    if len(copies) < 2 or copies[-1].op.operands[0].type.element == value.type.element:
        return None
    source = out = Indexed(copies[0].op.operands[1], tuple(range(len(value.type.shape))))
    for copy in copies:
        source = copy.source(builder, source.loops)
    widened = builder.generic(
        value.name, {"%in": source}, out, lambda number, out: builder.cast(number, out.type)
    )
    return widened.value


def _is_plain_copy(step: Copy | Op) -> bool:
    return isinstance(step, Copy) and None not in step.axes
