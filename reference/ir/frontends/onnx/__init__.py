"""ONNX's operators, which `iree-import-onnx` writes as `torch.operator "onnx.Add"(...)`.

Where a setting was an attribute in one opset and is an operand in a later one, one parameter of the
rule takes either.
"""

from typing import Any

from attnladder.reference.ir.core.ssa import Function, Op
from attnladder.reference.ir.errors import Unsupported
from attnladder.reference.ir.frontends.onnx import onnx_arithmetic, onnx_attention, onnx_shapes
from attnladder.reference.ir.frontends.signatures import Rule, plain, takes
from attnladder.reference.ir.text.forms import generic as parse

__all__ = ["RULES", "attributes", "opset", "parse"]

_RULES = onnx_arithmetic.RULES | onnx_shapes.RULES | onnx_attention.RULES
RULES = {f"onnx.{name}": rule for name, rule in _RULES.items()}
_PREFIX = "torch.onnx."


def opset(function: Function) -> int:
    """The version of the operators, or 0 if the function does not come from ONNX."""
    version = plain(function.attributes.get("torch.onnx_meta.opset_version"))
    return version if isinstance(version, int) else 0


def attributes(op: Op, rule: Rule) -> dict[str, Any]:
    """One that the rule does not know might change the result, and so is refused."""
    found = {
        name.removeprefix(_PREFIX): plain(x) for name, x in op.attributes.items() if _PREFIX in name
    }
    for name in found:
        if not takes(rule, name):
            raise Unsupported(f"its attribute `{name}` is not supported")
    return found
