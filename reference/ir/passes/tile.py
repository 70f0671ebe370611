"""`tile`: `online_attention` moves into an `scf.for`, and sees `block_kv` keys at a time.

acc, the row max and the row sum go round the loop. The scores of one tile are all that exist at
once, which is the point of FlashAttention.
"""

from dataclasses import replace

from attnladder.reference.ir.core.affine_maps import Arithmetic, ComputedMap, Variable
from attnladder.reference.ir.core.ssa import Op, Value
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.dialects.iree.lowering_config import config_of
from attnladder.reference.ir.dialects.upstream import scf
from attnladder.reference.ir.ops.indices import INDEX
from attnladder.reference.ir.passes.iree_parts import Attention
from attnladder.reference.ir.rewriting.builder import Builder, Indexed
from attnladder.reference.ir.rewriting.rules import Obstacle
from attnladder.reference.ir.rewriting.scalar_builder import Size, stem

DEFAULT_BLOCK_KV = 64
_STATE = "acc", "max", "sum"


def tile(builder: Builder, op: Op, *, block_kv: int | None = None) -> list[Value]:
    attention = Attention.of(op)
    if not attention.groups.keys:
        raise Obstacle(op, "stays: it has no loop over the keys")
    steps = _steps(attention, block_kv or config_of(op).block_kv or DEFAULT_BLOCK_KV)
    return _tiled(builder, attention, steps, [result.name for result in op.results])


def _steps(attention: Attention, block_kv: int) -> list[tuple[int, int]]:
    """The loops to tile, outermost first, each with its step.

    The keys may have several loops, as pages do. Inner ones that fit in a tile stay whole.
    """
    *outer, loop = attention.groups.keys
    while outer and (length := attention.static_length(loop)) and length <= block_kv:
        block_kv //= length
        loop = outer.pop()
    step = min(block_kv, attention.static_length(loop) or block_kv)
    return [*((each, 1) for each in outer), (loop, step)]


def _tiled(
    builder: Builder, attention: Attention, steps: list[tuple[int, int]], names: list[str]
) -> list[Value]:
    if not steps:
        return attention.build(builder, *names)
    (loop, step), *inner_steps = steps
    length = attention.length(builder, loop)
    state = [each for each in attention.operands[-3:] if each]

    def body(start: Value, *carried: Value) -> list[Value]:
        count = _keys_in_tile(builder, start, step, length)
        q, k, v, scale, mask, *_ = attention.operands
        k, v = (_sliced(builder, each, loop, start, count) for each in (k, v))
        mask = mask and _sliced(builder, mask, loop, start, count)
        outs = (Indexed(value, each.loops) for value, each in zip(carried, state, strict=True))

        def index_among_all_keys(along: int) -> Value:
            index = attention.index(builder, along)
            return builder.scalar("%key", "arith.addi", start, index) if along == loop else index

        region = attention.moved_region(builder, index_among_all_keys)
        one_tile = replace(
            attention, operands=iree_spec.Operands(q, k, v, scale, mask, *outs), region=region
        )
        return _tiled(builder, one_tile, inner_steps, [f"%new_{name}" for name in _STATE])

    first = [each.value for each in state]
    carried = [Value(value.type, f"%old_{name}") for value, name in zip(first, _STATE, strict=True)]
    region = builder.region([Value(INDEX, "%start"), *carried], body, scf.YIELD)
    bounds = map(builder.index, (0, length, step))
    results = [(name, value.type) for name, value in zip(names, first, strict=True)]
    return builder.add(scf.FOR, [*bounds, *first], dict(results), regions=[region]).results


def _keys_in_tile(builder: Builder, start: Value, step: int, length: Size) -> Size:
    """`min(step, length - start)`, since the last tile may be short."""
    if step == 1 or (isinstance(length, int) and length % step == 0):
        return step
    left = Arithmetic("-", Variable("s", 0), Variable("d", 0))
    map = ComputedMap(1, 1, (step, left), alias="#tile_length", loop_names=("start",))
    operands = [start, builder.index(length)]
    return builder.add("affine.min", operands, {"%count": INDEX}, {"map": map}).result


def _sliced(builder: Builder, operand: Indexed, loop: int, start: Value, count: Size) -> Indexed:
    tensor, loops = operand
    if loop not in loops:
        return operand
    starts: list[Size] = [start if each == loop else 0 for each in loops]
    sizes = [count if each == loop else builder.size(tensor, a) for a, each in enumerate(loops)]
    return Indexed(builder.slice(f"{stem(tensor)}_tile", tensor, starts, sizes), loops)
