"""The table from an op's name to its definition, gathered from each family of dialects."""

from attnladder.reference.ir.dialects import fused, iree, migraphx, tosa, upstream
from attnladder.reference.ir.ops.definition import OpDefinition

OPS: dict[str, OpDefinition] = upstream.OPS | iree.OPS | migraphx.OPS | tosa.OPS | fused.OPS
