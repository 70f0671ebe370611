"""Our own dialect. Its one op, `attnladder.attention`, is where IR meets the ladder.

`fused_op` runs it, and `fused_spec` says what its operands mean. The other files are the steps from
those operands to a `Problem`, and from a kernel's `Result` to the op's results.
"""

from attnladder.reference.ir.dialects.fused import fused_op

OPS = fused_op.OPS
