"""The row statistics that a module uses outside its softmax, above all lse.

The kernel has them anyway. Were they left to the interpreter, it would compute every score again.
"""

from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.dialects.fused.fused_spec import Clause, Kind
from attnladder.reference.ir.lifting.fusion import Fusion
from attnladder.reference.ir.lifting.node_graph import Graph
from attnladder.reference.ir.lifting.nodes import Node
from attnladder.reference.ir.lifting.softmax import Softmax, log_sum
from attnladder.reference.ir.lifting.tracing import Tensor
from attnladder.reference.ir.ops.definition import Role


def find(fusion: Fusion, softmax: Softmax, product: Node, graph: Graph) -> None:
    """Offer lse, the max and the sum as results of `fusion`, where other ops read them.

    `product` is that of Q and K. If other ops also read the scores or the weights, the interpreter
    has to compute those anyway, and nothing is offered.
    """
    row_max, row_sum = softmax.row_max, softmax.row_sum
    if row_max is None or softmax.in_base_2:
        return
    derived = [node for node in graph.nodes.values() if node.product is product]
    found, ops = {}, set(fusion.ops)
    for node in derived:
        passed: list[Node] = []
        if (tensor := _by_row(node, row_max)) is None:
            continue
        source = tensor.unrounded_source(passed)
        if source.role is Role.ADD and log_sum(source, passed) == (row_max, row_sum):
            found[node] = Clause(Kind.LSE, node.value, tensor.layout)
            if source.node.owner is node.owner:  # the op that adds, and not a later view of it
                ops.update(each.owner for each in passed if each.owner)
        elif source in (row_max, row_sum) and source.role is not Role.SELECT:  # a guarded max
            kind = Kind.ROW_MAX if source == row_max else Kind.ROW_SUM
            found[node] = Clause(kind, node.value, tensor.layout)
    # These are the values that the fused ops make and that other ops read.
    escaping = [x for x in derived if x.value and x.owner in ops and graph.readers[x.value] - ops]
    escaping = [node for node in escaping if node.owner is not fusion.last]
    if all(node in found for node in escaping):
        fusion.statistics = [found[node] for node in escaping]
        fusion.ops = ops


def _by_row(node: Node, row_max: Tensor) -> Tensor | None:
    """`node`, supposing that it holds one number for each row, in the order of `row_max`."""
    sizes = [[size for size in each.shape if size != 1] for each in (node, row_max.node)]
    if sizes[0] == sizes[1]:
        axes = (
            axis for axis, size in zip(row_max.layout, row_max.node.shape, strict=True) if size != 1
        )
        return Tensor(node, tuple(() if size == 1 else next(axes) for size in node.shape))
    if None in sizes[0] + sizes[1]:
        return None
    layout = layouts.regrouped(layouts.factors(row_max.layout), node.shape)
    return None if layout is None else Tensor(node, layout)
