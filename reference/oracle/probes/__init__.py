"""The calls that a kernel is put through.

A probe starts as a `Recipe`, which names sizes, options and patterns of values. A `Draft` fits it
to the kernel's contract and draws the values, which gives a `Case`.
"""

from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes.addresses import narrow_integer_probes, stride_probes
from attnladder.reference.oracle.probes.covering import covering_probes
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.families import small_probes
from attnladder.reference.oracle.probes.shapes import asked_probes, model_probes

__all__ = ["asked_probes", "recipes"]


def recipes(contract: Contract, seed: int) -> list[Recipe]:
    """Every probe of ours that suits the contract: first the light ones, then the heavy."""
    ours = [
        *small_probes(contract, seed),
        *stride_probes(),
        *covering_probes(contract, seed),
        *model_probes(contract),
        *narrow_integer_probes(contract),
    ]
    suitable = [recipe for recipe in ours if recipe.suits(contract)]
    return sorted(suitable, key=lambda recipe: recipe.shape(contract.limits).is_heavy)
