from attnladder.reference.core.backward_problem import BackwardProblem, Gradients

def cpu_backward(
    problem: BackwardProblem, *, isa: str | None = None, block_kv: int | None = None, team: int = 0
) -> Gradients: ...
