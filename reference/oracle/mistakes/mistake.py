"""`Mistake`: a broken kernel, its name, and where it applies."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from attnladder.reference.core.formats import FORMATS, DType, cache_dtype
from attnladder.reference.oracle.mistakes.flash import Flash
from attnladder.reference.oracle.trial import Kernel

TILES = (64, 128, 32, 16, 256, 8, 48, 96, 512)

# How a diagnosis recognises a mistake: its output is the kernel's; or its errors are as large,
# since two kernels never round alike; or a rule about the kernel's behaviour names it.
Evidence = Literal["output", "error size", "behaviour"]


@dataclass(frozen=True)
class Mistake:
    """One way to get attention wrong."""

    name: str
    features: tuple[str, ...]
    """What `check` must be told that the kernel has, for the mistake to show."""
    dtypes: tuple[DType, ...]
    """The dtypes of K and V in which it is a mistake."""
    _message: str
    _model: type[Flash]
    _variants: tuple[dict[str, Any], ...]  # the first is the library's kernel
    _evidence: Evidence

    @property
    def message(self) -> str:
        return self._message.format(**self._variants[0])

    @property
    def _steps(self) -> set[str]:
        """The names that its model defines in place of `Flash`'s."""
        classes = self._model.__mro__[: self._model.__mro__.index(Flash)]
        return {name for each in classes for name in vars(each)}

    def kernel(self) -> Kernel:
        """A new `kernel(q, k, v, **options)` with this mistake, for NumPy arrays."""
        return self._model(**self._variants[0])

    def __repr__(self) -> str:
        return f"<Mistake {self.name}: {self.message}>"


def mistake(
    message: str,
    *features: str,
    dtypes: Iterable[Any] = FORMATS,
    evidence: Evidence = "output",
    **settings: Iterable[Any],
) -> Callable[[type[Flash]], Mistake]:
    """A decorator that replaces a subclass of `Flash` with a `Mistake`.

    The public name is the class's: `CausalTopLeft` gives "causal_top_left". A setting, such as
    `tile=(64, 128)`, lists the values of that attribute that a diagnosis tries.
    """
    variants = tuple(
        dict(zip(settings, values, strict=True)) for values in product(*settings.values())
    )

    def wrap(model: type[Flash]) -> Mistake:
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", model.__name__).lower()
        applies = tuple(map(cache_dtype, dtypes))
        return Mistake(name, features, applies, message, model, variants, evidence)

    return wrap
