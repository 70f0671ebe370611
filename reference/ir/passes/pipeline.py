"""The table of passes, and running a list of them such as `to-online,tile{block_kv=16}`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.ir.core.ssa import Function
from attnladder.reference.ir.dialects.fused import fused_spec
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.lifting.lift_attention import lift_attention
from attnladder.reference.ir.passes.decompose import decompose
from attnladder.reference.ir.passes.fuse_broadcast import CHOICES, fuse_broadcast
from attnladder.reference.ir.passes.tile import tile
from attnladder.reference.ir.passes.to_online import to_online
from attnladder.reference.ir.rewriting.builder import DIM
from attnladder.reference.ir.rewriting.rules import Rewritten, Rule, holds, rewrite

MAX_PASSES = 16  # each `tile` nests the IR deeper
FUSE_BROADCAST = "fuse-broadcast"


def _lift(function: Function) -> Rewritten:
    lifted = lift_attention(function, only_unfused=True)
    if len(lifted.sites) > sum(op.name == fused_spec.ATTENTION for op in function.body.ops):
        return Rewritten(lifted.function, lifted.obstacles)
    notes = lifted.obstacles or [_what_there_is(function, "no softmax between two products")]
    return Rewritten(function, notes)


def _at(op_names: tuple[str, ...], rule: Rule, *also_at: str) -> Callable[..., Rewritten]:
    def run(function: Function, **options: Any) -> Rewritten:
        if holds(function, *op_names):
            return rewrite(function, op_names + also_at, partial(rule, **options))
        return Rewritten(function, [_what_there_is(function, f"no {op_names[0]}")])

    return run


def _what_there_is(function: Function, missing: str) -> str:
    note = f"@{function.name} has {missing}"
    for name, next_pass in _NEXT_PASS.items():
        if holds(function, name):
            return f"{note}. The next pass for its {name} is {next_pass}"
    return f"{note}. Run lift-attention first" if lift_attention(function).sites else note


_NEXT_PASS = {
    fused_spec.ATTENTION: "to-online",
    iree_spec.ATTENTION: "to-online",
    iree_spec.ONLINE_ATTENTION: "tile or decompose",
}


def _size(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ArgumentError("a whole number from 1 to 999999999")
    return int(text)


def _choice(text: str) -> str:
    if text not in CHOICES:
        raise ArgumentError(" or ".join(CHOICES))
    return text


@dataclass(frozen=True)
class Pass:
    run: Callable[..., Rewritten]
    options: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)
    """For each option, its reader, which raises ArgumentError to say what it wants."""


PASSES = {
    "lift-attention": Pass(_lift),
    FUSE_BROADCAST: Pass(
        _at((iree_spec.ATTENTION, iree_spec.ONLINE_ATTENTION), fuse_broadcast, DIM),
        {"into": _choice},
    ),
    "to-online": Pass(_at((iree_spec.ATTENTION, fused_spec.ATTENTION), to_online)),
    "tile": Pass(_at((iree_spec.ONLINE_ATTENTION,), tile), {"block_kv": _size}),
    "decompose": Pass(_at((iree_spec.ONLINE_ATTENTION,), decompose)),
}


@dataclass(frozen=True)
class Step:
    """One pass, with its options."""

    name: str
    options: Mapping[str, Any]

    def __str__(self) -> str:
        options = " ".join(f"{key}={value}" for key, value in self.options.items())
        return self.name + (options and f"{{{options}}}")


def read_steps(text: str) -> list[Step]:
    """`a,b{key=value key=value}`, as `mlir-opt` spells a pipeline."""
    items = [item for item in map(str.strip, text.split(",")) if item]
    if len(items) > MAX_PASSES:
        raise ArgumentError(f"there are {len(items)} passes, and the limit is {MAX_PASSES}")
    return list(map(_read_step, items))


def _read_step(text: str) -> Step:
    name, brace, rest = map(str.strip, text.partition("{"))
    if name not in PASSES:
        raise ArgumentError(
            f"there is no pass {name[:100]!r}; choose from {', '.join(PASSES)}, "
            "with any option in braces, as in tile{block_kv=16}"
        )
    if brace and not rest.endswith("}"):
        raise ArgumentError(f"the options of {name} must end with }}, as in tile{{block_kv=16}}")
    readers, options = PASSES[name].options, {}
    for option in "=".join(map(str.strip, rest[:-1].split("="))).split():
        key, _, value = option.partition("=")
        if (key := key.replace("-", "_")) not in readers:
            raise ArgumentError(
                f"{name} has no option {key!r}; it has {', '.join(readers) or 'none'}"
            )
        try:
            options[key] = readers[key](value)
        except ArgumentError as wanted:
            raise ArgumentError(f"{name}'s {key} is {value!r}; it must be {wanted}") from None
    return Step(name, options)


def run_steps(function: Function, steps: Iterable[Step]) -> Rewritten:
    """`function` itself is left alone."""
    notes = []
    for step in steps:
        done = PASSES[step.name].run(function, **step.options)
        function = done.function
        notes += [f"{step.name}: {note}" for note in done.notes]
    return Rewritten(function, notes)
