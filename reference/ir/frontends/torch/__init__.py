"""The torch dialect, as iree-turbine exports it, decomposed or not.

Its ops take every setting as an operand. Those that `torch.constant` and `ListConstruct` make reach
a rule as Python's own numbers, lists and None. The element type of a result is the declared one, so
the operands that name a dtype, a layout or a device are passed over.
"""

from typing import Any

from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.frontends.signatures import Rule, plain, takes
from attnladder.reference.ir.frontends.torch import aten_arithmetic, aten_layers, aten_shapes
from attnladder.reference.ir.frontends.torch.torch_values import HINTS, SCALAR_TYPES, parse
from attnladder.reference.ir.frontends.torch.torch_values import RULES as _VALUES

__all__ = ["HINTS", "RULES", "SCALAR_TYPES", "attributes", "parse"]

_ATEN = aten_arithmetic.RULES | aten_shapes.RULES | aten_layers.RULES
RULES = _VALUES | {
    name if name.startswith("torch.") else f"torch.aten.{name}": rule
    for name, rule in _ATEN.items()
}


def attributes(op: Op, rule: Rule) -> dict[str, Any]:
    return {name: plain(value) for name, value in op.attributes.items() if takes(rule, name)}
