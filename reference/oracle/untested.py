"""What a check did not cover, in sentences. A pass means little without them."""

from collections.abc import Iterator, Sequence

from attnladder.reference.core.formats import short_name
from attnladder.reference.oracle.case import Shape
from attnladder.reference.oracle.contract import FEATURES, POSITIONED, TRAINING_FEATURES, Contract

NAMES_SHOWN = 2


def probes_left_out(
    stopped_because: str, skipped: Sequence[str], blind: Sequence[str]
) -> Iterator[str]:
    if stopped_because:
        yield f"the remaining probes were not run, because {stopped_because}"
    if skipped:
        yield f"{_some(skipped)} were skipped, because they overflow the declared precision"
    if blind:
        yield f"{_some(blind)} decide nothing: in this precision, 0.5 times the right answer passes"


def _some(names: Sequence[str]) -> str:
    return f"{len(names)} of the probes, such as {' and '.join(names[:NAMES_SHOWN])},"


def sizes_not_reached(shapes: Sequence[Shape]) -> Iterator[str]:
    if not shapes:
        return
    most = Shape(*map(max, zip(*shapes, strict=True)))
    largest = max(shapes, key=lambda shape: shape.queries * shape.keys)
    pages = f", {most.pages:,} pages" if most.pages else ""
    yield (
        f"no probe went beyond {most.batch:,} batches, {most.heads:,} heads, {most.queries:,} "
        f"queries, {most.keys:,} keys{pages} or a head size of {most.dim}, each taken by "
        f"itself: the largest matrix of scores was {largest.queries:,} x "
        f"{largest.keys:,}; add your own sizes with `shapes`"
    )
    if page_sizes := sorted({shape.page_size for shape in shapes if shape.pages}):
        yield f"the only page sizes were {', '.join(map(str, page_sizes))}; see `limits.page_sizes`"


def not_declared(contract: Contract, with_backward: bool) -> Iterator[str]:
    limits = contract.limits
    if missing := [name for name in FEATURES if name not in contract.features]:
        yield f"these features were not declared: {', '.join(missing)}"
    ruled_out = {
        "other head sizes": limits.head_sizes is not None,
        "other page sizes": "paged" in contract.features
        and (limits.page_sizes is not None or limits.page_multiple > 1),
        "other sizes of block": limits.block_sizes is not None,
        "other lengths than whole tiles": limits.query_multiple * limits.key_multiple > 1,
        "M that differs from N": limits.square,
        f"queries that do not stand at the {limits.alignment} of the keys": (
            limits.alignment != "any" and bool(contract.features & POSITIONED)
        ),
        "a window with a right side": limits.window_sides == "left",
        "arrays that are not contiguous": limits.strides == "contiguous",
        "a last axis that is not contiguous": limits.strides == "rows",
        "rows that see no key": not limits.empty_rows,
        f"calls without {' and '.join(limits.always)}": bool(limits.always),
    }
    if any(ruled_out.values()):
        yield f"the limits rule out {'; '.join(what for what in ruled_out if ruled_out[what])}"
    dtypes = f"Q in {short_name(contract.dtype)} and K and V in {short_name(contract.kv_dtype)}"
    probed = "the forward pass, dq, dk and dv were" if with_backward else "the forward pass was"
    yield f"only {probed} probed, with {dtypes}, and without dropout"
    if with_backward and (inference := contract.features - TRAINING_FEATURES - {"lse"}):
        yield f"the backward pass was not probed with {' or '.join(sorted(inference))}"
