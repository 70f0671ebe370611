"""Inside IR, `config` is only a hint, so that a module tuned for one GPU still runs anywhere."""

import copy
from dataclasses import replace

from attnladder.reference.core.config import NO_SETTINGS, Config
from attnladder.reference.problem import Problem, Result
from attnladder.rungs import Rung, choose


def hinted(rung: Rung, problem: Problem) -> Problem:
    """The problem with as much of its `config` as the rung takes."""
    if problem.config == NO_SETTINGS:
        return problem
    qk, pv = problem.config.qk, problem.config.pv
    instructions, tiles = (
        Config(qk=replace(qk, **dropped), pv=replace(pv, **dropped))
        for dropped in ({"block_q": None, "block_kv": None}, {"instruction": None})
    )
    choices = (with_config(problem, config) for config in (problem.config, instructions, tiles))
    taken = (choice for choice in choices if not rung.refusal(choice))
    return next(taken, None) or with_config(problem, NO_SETTINGS)


def with_config(problem: Problem, config: Config) -> Problem:
    if config != problem.config:
        problem = copy.copy(problem)
        problem.config = config
    return problem


def attend(name: str, problem: Problem) -> Result:
    """Run a fused op's problem on the rung with this name, or for "auto" on the fastest."""
    rung = choose(name, with_config(problem, NO_SETTINGS))
    return rung.run(hinted(rung, problem))
