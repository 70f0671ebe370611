"""MLIR's dialects: `func`, `arith`, `math`, `complex`, `affine`, `tensor`, `linalg` and `scf`."""

from attnladder.reference.ir.dialects.upstream import (
    affine,
    arith,
    casts,
    complex_numbers,
    forall,
    func,
    linalg,
    linalg_named,
    math,
    reshapes,
    scf,
    slices,
    tensor,
)

OPS = {
    **affine.OPS,
    **arith.OPS,
    **casts.OPS,
    **complex_numbers.OPS,
    **forall.OPS,
    **func.OPS,
    **linalg.OPS,
    **linalg_named.OPS,
    **math.OPS,
    **reshapes.OPS,
    **scf.OPS,
    **slices.OPS,
    **tensor.OPS,
}
