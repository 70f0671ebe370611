"""The ops that end a block, in every dialect. Their operands are the block's results."""

from attnladder.reference.ir.definition import ANY_NUMBER, OpDefinition, Role
from attnladder.reference.ir.syntax import forms

_TERMINATOR = OpDefinition(
    evaluate=lambda interpreter, op, *arrays: [],
    verify=lambda op: None,  # the op that owns the block knows which types it needs
    operands=ANY_NUMBER,
    role=Role.TERMINATOR,
    syntax=forms.terminator,
    results=0,
)

OPS = dict.fromkeys(
    ("return", "func.return", "util.return", "linalg.yield", "iree_linalg_ext.yield"), _TERMINATOR
)
