from attnladder.reference.core.rung import Rung
from attnladder.reference.problem import Problem, Result

RUNG: Rung

def cpu(
    problem: Problem, *, isa: str | None = None, block_kv: int | None = None, team: int = 0
) -> Result: ...
