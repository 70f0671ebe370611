from attnladder.reference.core.rung import Rung
from attnladder.reference.problem import Problem, Result

RUNG: Rung

def cython_scalar(problem: Problem) -> Result: ...
