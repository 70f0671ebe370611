"""StableHLO, as `jax.jit(f).lower(...).as_text()` prints it, with the `chlo` ops that JAX adds."""

from attnladder.reference.ir.frontends.stablehlo import hlo_arrays, hlo_regions
from attnladder.reference.ir.frontends.stablehlo.hlo_syntax import attributes, parse

__all__ = ["RULES", "attributes", "parse"]

RULES = hlo_arrays.RULES | hlo_regions.RULES
