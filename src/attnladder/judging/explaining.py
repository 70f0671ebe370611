"""Why an attention's output is wrong: where its errors lie, and which known mistake makes them.

`al.check` finds more, because it can call the kernel again. Here there is only the one result.
"""

from collections.abc import Iterator

from attnladder.climb.fitting import options_of
from attnladder.reference.core.formats import Array
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.diagnosis.clues import where_wrong
from attnladder.reference.oracle.diagnosis.hypotheses import best_hypothesis
from attnladder.reference.oracle.trial import judge
from attnladder.reference.problem import Problem

MOST_SCORES = 1 << 22  # each mistake is tried by running a model of it, so larger problems are not


def explanations(problem: Problem, precision: Precision, out: Array) -> Iterator[str]:
    options = {
        name: x for name, x in options_of(problem).items() if x is not None and x is not False
    }
    for name in "config", "out_dtype":
        del options[name]
    if not problem.softcap:
        del options["softcap"]
    if not (problem.causal or problem.window):
        options.pop("past_len", None)
    case = Case("given", problem.q, problem.k, problem.v, options, precision)
    trial = judge(case, {"out": out.astype(precision.output)})
    if not trial.fault or not trial.results:
        return
    for clue in where_wrong(trial):
        yield clue.removeprefix(f"in the probe {case.name}, ")
    if problem.batch * problem.heads * problem.queries * problem.keys > MOST_SCORES:
        yield "the problem is too large to try the known mistakes on it"
    elif support := best_hypothesis(trial, [trial], []):
        mistake = support.hypothesis
        yield f"the known mistake `{mistake.mistake.name}` gives this result: {mistake.message}"
