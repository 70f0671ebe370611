"""`Config`: how a kernel is to run each of the two products."""

from dataclasses import dataclass

from attnladder.reference.core import arguments
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError


def _require_instruction(name: str) -> None:
    # Imported here, so that a call that names no instruction loads none of their layouts.
    from attnladder.reference.lanes.instructions import INSTRUCTIONS

    if name not in INSTRUCTIONS:
        known = ", ".join(INSTRUCTIONS)
        raise ArgumentError(f"there is no instruction {name!r}; choose from {known}")


@dataclass(frozen=True, kw_only=True)
class Product:
    """The settings of one product. One left as None is the rung's own choice."""

    instruction: str | None = None
    """A matrix instruction, by a name that `attnladder layout` lists."""
    block_q: int | None = None
    """The queries in a tile."""
    block_kv: int | None = None
    """The keys in a tile."""

    def __post_init__(self) -> None:
        if self.instruction is not None:
            _require_instruction(self.instruction)
        for name in "block_q", "block_kv":
            if (size := getattr(self, name)) is not None:
                arguments.positive_integer(name, size)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings for Q @ K.T and for P @ V. A rung that cannot honour all of them raises."""

    qk: Product = Product()
    pv: Product = Product()

    def __post_init__(self) -> None:
        for name in "qk", "pv":
            if not isinstance(product := getattr(self, name), Product):
                raise ArgumentTypeError(
                    f"config.{name} must be an attnladder.Product, not {product!r}"
                )
        for name in "block_q", "block_kv":
            of_qk, of_pv = getattr(self.qk, name), getattr(self.pv, name)
            if of_qk is not None and of_pv is not None and of_qk != of_pv:
                raise ArgumentError(f"qk and pv differ in {name}, but one's result feeds the other")

    @property
    def block_q(self) -> int | None:
        return self.qk.block_q or self.pv.block_q

    @property
    def block_kv(self) -> int | None:
        return self.qk.block_kv or self.pv.block_kv

    @property
    def names_instruction(self) -> bool:
        return bool(self.qk.instruction or self.pv.instruction)

    def allows(self, qk: str | None, pv: str | None, block_q: int, block_kv: int) -> bool:
        """Whether a kernel with these two instructions and tile sizes is what this asks for."""
        kernel = qk, pv, block_q, block_kv
        asked = self.qk.instruction, self.pv.instruction, self.block_q, self.block_kv
        return all(each in (None, own) for each, own in zip(asked, kernel, strict=True))


NO_SETTINGS = Config()


def checked_config(value: object) -> Config:
    if not isinstance(value, Config):
        raise ArgumentTypeError(f"config must be an attnladder.Config, not {value!r}")
    return value
