"""The library of mistakes: one deliberately broken kernel for each.

Each is `Flash` with one step replaced. They are the hypotheses that a diagnosis tries, and a way
to score any test of attention.
"""

from types import MappingProxyType

from attnladder.reference.oracle.mistakes import addressing, calls, logits, masks, rounding, softmax
from attnladder.reference.oracle.mistakes.mistake import Mistake

MISTAKES = MappingProxyType(
    {
        value.name: value
        for module in (masks, addressing, logits, softmax, rounding, calls)
        for value in vars(module).values()
        if isinstance(value, Mistake)
    }
)

__all__ = ["MISTAKES", "Mistake"]
