"""rocMLIR's `migraphx` dialect, but for its convolutions. Every shape is static.

The strides in a type place a function's arguments in memory. Inside, values are logical arrays,
and hand-written tests carry impossible strides, so only `multibroadcast` looks at them.
"""

from dataclasses import replace

from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.migraphx import (
    migraphx_arithmetic,
    migraphx_attention,
    migraphx_quantised,
    migraphx_views,
)
from attnladder.reference.ir.ops.definition import OpDefinition
from attnladder.reference.ir.text import writers


def _in_dialect(definition: OpDefinition) -> OpDefinition:
    def verify(op: Op) -> None:
        for value in (*op.operands, *op.results):
            _ = value.type.static_shape  # raises for a dynamic size
        definition.verify(op)

    return replace(definition, verify=verify, write=definition.write or writers.arrow)


OPS = {
    f"migraphx.{name}": _in_dialect(definition)
    for part in (migraphx_views, migraphx_arithmetic, migraphx_quantised, migraphx_attention)
    for name, definition in part.OPS.items()
}
