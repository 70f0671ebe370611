"""Feeding the first product's result to the second: how much of P must change lane?

AMD's D matches its B, so both products run transposed: S^T = K Q^T, and P^T is B. NVIDIA's D
matches its A, so S = Q K^T, and P is A.
"""

from dataclasses import dataclass

import numpy as np

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import Array
from attnladder.reference.lanes.display import html_table
from attnladder.reference.lanes.instructions import Instruction


@dataclass(frozen=True)
class Chain:
    """One operand of the second product, as (queries, keys) tables of lanes."""

    held_by: Array  # after the first product
    needed_by: Array  # for the second

    @property
    def moved(self) -> int:
        """The count of values that change lane, of `held_by.size`."""
        return int((self.held_by != self.needed_by).sum())

    @property
    def key_order(self) -> list[int] | None:
        """The key for each K slot such that no value changes lane, if there is such an order.

        A sum does not care in which order its terms come, so long as V's rows follow the same one.
        """
        # Each lane fills its own slots with its own keys, both in ascending order.
        slots, keys = (np.argsort(x[0], kind="stable") for x in (self.needed_by, self.held_by))
        order = keys[np.argsort(slots)]
        return list(map(int, order)) if (self.held_by[:, order] == self.needed_by).all() else None

    def _repr_html_(self) -> str:
        sides = {"held after the first product": self.held_by, "needed next": self.needed_by}
        tables = (html_table(side, lanes, ("query", "key")) for side, lanes in sides.items())
        return f"<p>{self.moved} of {self.held_by.size} values change lane</p>{''.join(tables)}"


def chain(first: Instruction, second: Instruction) -> Chain:
    if (first.vendor, first.d.lanes) != (second.vendor, second.d.lanes):
        raise ArgumentError(f"{first.name} and {second.name} do not run on the same set of lanes")
    result, operand = first.d, second.a
    if first.vendor == "AMD" and second.b is not None:
        result, operand = first.d.transposed(), second.b.transposed()
    # Results are laid side by side, or cut, to the operand's size.
    queries, keys = np.indices(operand.shape)
    held_by = result.owners[0][queries % result.shape[0], keys % result.shape[1]]
    return Chain(held_by, operand.owners[0])
