"""IREE's dialects: its attention ops, and what its tests and dumps put around them."""

from attnladder.reference.ir.dialects.iree import (
    flow,
    hal,
    iree_attention,
    iree_gather,
    iree_scan,
    self_checks,
    util,
)

OPS = {
    **flow.OPS,
    **hal.OPS,
    **iree_attention.OPS,
    **iree_gather.OPS,
    **iree_scan.OPS,
    **self_checks.OPS,
    **util.OPS,
}
