"""TOSA: the ops of unfused attention, and the usual ones around it.

Before TOSA 1.0, shapes, shifts and zero points were attributes. Now they are constant operands,
which follow the tensors. Each op here reads both.
"""

from dataclasses import replace

from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.tosa import (
    tosa_arithmetic,
    tosa_integer,
    tosa_layout,
    tosa_quantised,
    tosa_spelling,
)
from attnladder.reference.ir.errors import Unsupported
from attnladder.reference.ir.ops.definition import OpDefinition, Role
from attnladder.reference.ir.text import writers


def _in_dialect(definition: OpDefinition) -> OpDefinition:
    def verify(op: Op) -> None:
        for value in op.operands:
            if not value.type.ranked:
                raise Unsupported(f"{value.name} has no rank; run --tosa-infer-shapes first")
        definition.verify(op)

    # Most versions of MLIR read `tosa.const` only in the generic form.
    write = None if definition.role is Role.CONSTANT else writers.functional
    return replace(definition, verify=verify, syntax=tosa_spelling.parse, write=write)


OPS = {
    f"tosa.{name}": _in_dialect(definition)
    for part in (tosa_layout, tosa_arithmetic, tosa_quantised, tosa_integer)
    for name, definition in part.OPS.items()
}
