"""The calls that a kernel is put through.

A probe starts as a `Recipe`, which names sizes, options and patterns of values. A `Draft` fits it
to the kernel's contract and draws the values, which gives a `Case`.
"""

from attnladder.reference.oracle.contract import Contract
from attnladder.reference.oracle.probes.addresses import narrow_integer_probes, stride_probes
from attnladder.reference.oracle.probes.backward import is_affordable, own_probes, with_grad_out
from attnladder.reference.oracle.probes.covering import covering_probes
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.probes.families import family_probes
from attnladder.reference.oracle.probes.serving import serving_probes
from attnladder.reference.oracle.probes.shapes import asked_probes, model_probes

__all__ = ["asked_probes", "backward_recipes", "recipes", "with_grad_out"]


def recipes(contract: Contract, seed: int) -> list[Recipe]:
    """Every probe of ours that suits the contract: first the light ones, then the heavy."""
    ours = [
        *family_probes(contract, seed),
        *serving_probes(contract),
        *stride_probes(contract),
        *covering_probes(contract, seed),
        *model_probes(contract),
        *narrow_integer_probes(contract),
    ]
    return _in_order(ours, contract)


def backward_recipes(contract: Contract, seed: int) -> list[Recipe]:
    """The same for a backward pass, whose contract is `for_backward`'s."""
    shared = [recipe for recipe in recipes(contract, seed) if is_affordable(recipe, contract)]
    return _in_order([*with_grad_out([*shared, *own_probes()], seed)], contract)


def _in_order(ours: list[Recipe], contract: Contract) -> list[Recipe]:
    suitable = [recipe for recipe in ours if recipe.suits(contract)]
    return sorted(suitable, key=lambda recipe: recipe.shape(contract.limits).is_heavy)
