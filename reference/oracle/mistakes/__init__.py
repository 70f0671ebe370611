"""The library of mistakes: one deliberately broken kernel for each.

Each is `Flash` with one step replaced. They are the hypotheses that a diagnosis tries, and a way
to score any test of attention. Those of the backward pass alter `FlashBackward` instead.
"""

from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType, ModuleType

from attnladder.reference.core.rung import TRAINING_FORMATS
from attnladder.reference.oracle.contract import TRAINING_FEATURES
from attnladder.reference.oracle.mistakes import (
    addressing,
    calls,
    gradients,
    logits,
    masks,
    rounding,
    serving,
    softmax,
)
from attnladder.reference.oracle.mistakes.flash_backward import FORWARD_ONLY, backward_of
from attnladder.reference.oracle.mistakes.mistake import Mistake


def _defined_in(*modules: ModuleType) -> dict[str, Mistake]:
    values = (value for module in modules for value in vars(module).values())
    return {value.name: value for value in values if isinstance(value, Mistake)}


def _repeated_in_backward() -> Iterator[Mistake]:
    """The forward's mistakes in the steps that a backward pass takes again."""
    for each in MISTAKES.values():
        in_shared_steps = each._evidence != "behaviour" and not each._steps & FORWARD_ONLY
        in_training = TRAINING_FEATURES.issuperset(each.features)
        if in_shared_steps and in_training and TRAINING_FORMATS.intersection(each.dtypes):
            yield replace(each, _model=backward_of(each._model))


MISTAKES = MappingProxyType(
    _defined_in(masks, addressing, logits, softmax, rounding, calls, serving)
)
BACKWARD_MISTAKES = MappingProxyType(
    _defined_in(gradients) | {each.name: each for each in _repeated_in_backward()}
)

__all__ = ["BACKWARD_MISTAKES", "MISTAKES", "Mistake"]
