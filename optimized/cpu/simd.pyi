from attnladder.reference.problem import Problem, Result

def cpu(
    problem: Problem, *, isa: str | None = None, block_kv: int | None = None, team: int = 0
) -> Result: ...
