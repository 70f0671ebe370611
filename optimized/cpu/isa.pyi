from attnladder.reference.core.formats import Array

INSTRUCTION_SETS: tuple[str, ...]
BF16_SETS: tuple[str, ...]

def multiply_add(rounds: int, isa: str | None = None) -> float: ...
def read(values: Array, isa: str | None = None) -> float: ...
