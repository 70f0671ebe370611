"""Recognising the `linalg` ops that compute nothing: they repeat, permute or widen a tensor."""

from collections.abc import Iterator
from typing import NamedTuple

from attnladder.reference.ir.core.attributes import AffineMap
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.upstream import linalg, reshapes
from attnladder.reference.ir.rewriting.builder import Builder, Indexed


class Copy(NamedTuple):
    op: Op
    axes: tuple[int | None, ...]
    """For each axis of the source, the result's axis that runs over it. None for an unread 1."""

    @property
    def moves(self) -> bool:
        return self.axes != tuple(range(len(self.op.result.type.shape)))

    def source(self, builder: Builder, loops: tuple[int, ...]) -> Indexed:
        """How to index the source, to read what `loops` read from the result."""
        read = [place for place, axis in enumerate(self.axes) if axis is not None]
        starts = [0, *read[1:], len(self.axes)]  # an unread axis merges into its neighbour
        counts = [starts[i + 1] - starts[i] for i in range(len(read))]
        tensor = builder.collapse(self.op.operands[0], counts)
        return Indexed(tensor, tuple(loops[axis] for axis in self.axes if axis is not None))


def as_copy(value: Value) -> Copy | None:
    op = value.producer
    if op is None or not linalg.is_structured(op):
        return None
    if (len(op.operands), len(op.results)) != (2, 1) or not op.operands[0].type.is_tensor:
        return None
    body = op.regions[0]
    yielded = body.yielded[0]
    while yielded.producer in body.ops and yielded.producer.name == "arith.extf":
        yielded = yielded.producer.operands[0]
    read, written = linalg.maps_of(op)
    if not (isinstance(read, AffineMap) and isinstance(written, AffineMap)):
        return None
    loops = [loop for loop in read.results if loop is not None]
    shape = op.operands[0].type.shape
    if (
        yielded is not body.arguments[0]
        or len(written.results) != written.loops
        or set(written.results) != set(range(written.loops))  # a reduction
        or len(set(loops)) < len(loops)  # a diagonal
        or any(loop is None and size != 1 for loop, size in zip(read.results, shape, strict=True))
    ):
        return None
    axes = (None if loop is None else written.results.index(loop) for loop in read.results)
    return Copy(op, tuple(axes))


def steps_back(value: Value) -> Iterator[Copy | Op]:
    """The copies and the `collapse_shape` ops that made `value`, the last one first."""
    while (op := value.producer) and (
        step := op if op.name == reshapes.COLLAPSE else as_copy(value)
    ):
        yield step
        value = op.operands[0]
