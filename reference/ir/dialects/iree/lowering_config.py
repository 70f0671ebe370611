"""From the attributes of an IREE attention op to the `Config` that steers a kernel.

IREE keeps a product's instruction in the `lowering_config` among its `qk_attrs` or `pv_attrs`, and
tile sizes there or in the op's own. Inside IR these are hints, so what we cannot use is left out.
"""

import math
import re
from typing import Any

from attnladder.reference.core.config import Config, Product
from attnladder.reference.ir.core.attributes import Opaque
from attnladder.reference.ir.core.loops import loop_sizes
from attnladder.reference.ir.core.ssa import Op
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.lanes.instructions import INSTRUCTIONS

LOWERING_CONFIG, MMA_KIND = "lowering_config", "mma_kind"
# Each lists one size for each loop, and 0 for a loop that it does not tile.
_TILE_SIZES = re.compile(r"\b(?:workgroup|reduction)\s*=\s*\[([^\]]*)\]")


def config_of(op: Op) -> Config:
    qk, pv, groups = iree_spec.qk_attrs(op), iree_spec.pv_attrs(op), iree_spec.loop_groups(op)
    loops = sorted(loop for group in groups for loop in group)
    stated = [
        _tile_sizes(op.attributes, loops),
        _tile_sizes(qk, loops, [loop for loop in loops if loop not in groups.v_dim]),
        _tile_sizes(pv, loops, [loop for loop in loops if loop not in groups.dim]),
    ]
    lengths = loop_sizes(op, [operand.type.shape for operand in op.operands])

    def block(group: list[int]) -> int | None:
        found = {
            math.prod(sizes.get(loop) or lengths.get(loop, 0) for loop in group)
            for sizes in stated
            if sizes.keys() & group
        }
        # One product's tile feeds the other's, so sizes that disagree say nothing.
        return min(found) if len(found) == 1 and 0 < min(found) < 2**31 else None

    block_q, block_kv = block(groups.queries), block(groups.keys)
    return Config(
        qk=Product(instruction=_instruction(qk), block_q=block_q, block_kv=block_kv),
        pv=Product(instruction=_instruction(pv), block_q=block_q, block_kv=block_kv),
    )


def counts_loops(op: Op) -> bool:
    """Whether its attributes hold a list with one entry a loop, which a new loop would spoil."""
    products = (
        _text(each, LOWERING_CONFIG) for each in (iree_spec.qk_attrs(op), iree_spec.pv_attrs(op))
    )
    return LOWERING_CONFIG in op.attributes or any(map(_TILE_SIZES.search, products))


def _instruction(attributes: dict[str, Any]) -> str | None:
    text = _text(attributes, MMA_KIND) or _text(attributes, LOWERING_CONFIG).partition(MMA_KIND)[2]
    return next((word for word in re.findall(r"\w+", text) if word in INSTRUCTIONS), None)


def _tile_sizes(attributes: dict[str, Any], *nests: list[int]) -> dict[int, int]:
    """The size of each tiled loop. A list belongs to whichever of `nests` has its length."""
    tiled: dict[int, int] = {}
    for text in _TILE_SIZES.findall(_text(attributes, LOWERING_CONFIG)):
        sizes = [int(size) for size in re.findall(r"(?<!\w)-?\d{1,18}\b", text)]
        for loops in nests:
            if len(loops) == len(sizes):
                tiled |= {loop: size for loop, size in zip(loops, sizes, strict=True) if size > 0}
    return tiled


def _text(attributes: dict[str, Any], key: str) -> str:
    found = attributes.get(key)
    return found.text if isinstance(found, Opaque) else found if isinstance(found, str) else ""
