"""Running a function as it is written, and keeping what goes into each attention and comes out."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from attnladder.reference.core.formats import Array
from attnladder.reference.ir.core.ssa import Block, Value
from attnladder.reference.ir.dialects import OPS
from attnladder.reference.ir.lifting.lift_attention import Lifted, Site
from attnladder.reference.ir.ops.full_interpreter import Interpreter, Watch


class Run(NamedTuple):
    """One run of an attention."""

    operands: list[Array]  # of the fused op
    literal: list[Array]  # the results of the module's own ops
    float64: list[Array]  # the same, were they not to round


class Recorder(Interpreter):
    """Its `watch` also sees inside loops and branches, and sees their arguments."""

    def run_block(
        self, block: Block, arguments: Sequence[Array], watch: Watch | None = None
    ) -> list[Array]:
        return super().run_block(
            block, list(map(self.watch, block.arguments, arguments)), self.watch
        )


def recorded(lifted: Lifted, arguments: list[Array]) -> Iterator[tuple[Site, list[Run]]]:
    """The first and the last run of each attention. One in a branch not taken has none."""

    def sources(site: Site) -> list[Value]:
        return [lifted.originals[value] for value in site.operand_ops.arguments]

    needs = {site: [*site.original_ops.arguments, *sources(site)] for site in lifted.sites}
    wanted = {value for values in needs.values() for value in values}
    latest: dict[Value, Array] = {}
    snapshots: dict[Site, list[dict[Value, Array]]] = {site: [] for site in needs}

    def watch(value: Value, array: Array) -> Array:
        if value in wanted:
            latest[value] = array
        for site in needs:
            if value is site.original_ops.ops[-2].result:
                snapshots[site][1:] = [{each: latest[each] for each in needs[site]}]
        return array

    def run(block: Block, arrays: list[Array], **options: Any) -> list[Array]:
        return Interpreter(OPS, **options).run_block(block, arrays)

    if needs:
        Recorder(OPS, watch=watch).run(lifted.source, arguments)
    for site in needs:
        runs = []
        for values in snapshots[site]:
            inputs = [values[value] for value in site.original_ops.arguments]
            operands = run(site.operand_ops, [values[value] for value in sources(site)])
            float64 = run(
                site.original_ops,
                inputs,
                unrounded=site.original_ops.ops,
                rounded_anyway=site.feeding,
            )
            runs.append(Run(operands, run(site.original_ops, inputs), float64))
        yield site, runs
