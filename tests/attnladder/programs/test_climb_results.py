"""`climb` on results other than `out`, and on a module's `config`."""

import re
from dataclasses import replace

import numpy as np
import pytest

import attnladder as al
from attnladder.climb.checking import SiteCheck
from attnladder.climb.recording import recorded
from attnladder.climb.report import Climb
from attnladder.reference.ir.modules.reader import examples
from attnladder.rungs import RUNGS
from support.lifting import Small, quick_climb
from support.linalg_attention import score_region

TINY = examples()["tiny"]
ONLINE = score_region("%y = arith.maximumf %s, %inf : f32", online=True)


def with_lse():
    m = Small()
    row_max = m.reduce("max", m.scores)
    weights = m.op("exp", m.op("sub", m.scores, row_max))
    total = m.reduce("sum", weights)
    out = m.dot(m.op("div", weights, total), m.v)
    return m.text(out, m.op("add", row_max, m.op("log", total)))


@pytest.mark.parametrize(
    ("text", "field", "blamed"),
    [
        (with_lse(), "lse", {"lse"}),
        (ONLINE, "lse", {"acc", "row_sum"}),
        (ONLINE, "row_max", {"row_max"}),
        (ONLINE, "out", {"acc"}),
    ],
    ids=["lse", "the sum", "the max", "acc"],
)
def test_a_small_error_in_any_result_fails(monkeypatch, text, field, blamed):
    program, right = al.parse(text), RUNGS["cpu"]
    assert quick_climb(program, program.random_inputs()).ok

    def slightly_off(problem):
        result = right.run(problem)
        return result._replace(**{field: getattr(result, field) + 1e-4})

    monkeypatch.setitem(RUNGS, "cpu", replace(right, run=slightly_off))
    row = quick_climb(program, program.random_inputs()).rows["cpu"]
    assert row.verdict == "FAIL"
    assert row.worst["float64"] in blamed


@pytest.mark.parametrize("earlier_max", [-np.inf, -3.4e38, 40])
def test_a_state_goes_on_from_any_max(earlier_max):
    program = al.parse(ONLINE)
    *ins, acc, row_max, row_sum = program.random_inputs()
    assert quick_climb(program, [*ins, acc, np.full_like(row_max, earlier_max), row_sum]).ok


def test_a_max_that_has_seen_no_key_does_not_swell_the_bound():
    program = al.parse(score_region("%y = arith.addf %s, %inf : f32", online=True))
    *ins, acc, row_max, row_sum = program.random_inputs()
    report = quick_climb(program, [*ins, acc, np.full_like(row_max, np.finfo("f").min), row_sum])
    assert report.ok
    assert max(report.rows[rung].bound for rung in ("exact", "cpu")) < 1e-4


def test_an_fp8_tile_may_underflow_below_the_earlier_max():
    """The second tile's P, exp(-8), is 0 in FP8, though it is 1 against that tile's own max."""
    text = re.sub(r"(<32x8|%q: tensor<4x8|: tensor<4x8(?=xf32>, ))xf32", r"\1xf8E4M3FN", TINY)
    program = al.parse(text).opt("to-online", "tile{block_kv=16}")
    q, (k, v) = np.ones((4, 8)), np.zeros((2, 32, 8))
    k[16:], v[16:] = -3, 1
    assert not program.run(q, k, v, rung="interpreter")[0].any()
    assert program.run(q, k, v, rung="cpu")[0].all()
    assert quick_climb(program, [q, k, v]).ok


def test_the_config_names_one_rung():
    program = al.load("fp8_mfma")
    ((site, (run,)),) = recorded(program.lifted, list(program.random_inputs()))
    check = SiteCheck(Climb("", {}), site, run)
    taken = {name: check.config_taken_by(rung) for name, rung in RUNGS.items()}
    assert [name for name in taken if taken[name] == "named"] == ["hip-vmfma-fp8"]
    assert (taken["online"], taken["cpu"]) == ("tiles", None)


def test_tile_sizes_reach_a_rung_that_takes_them_and_stop_none(monkeypatch):
    program, seen = al.parse(examples()["fp8_mfma"]), {}
    for name in "online", "cpu":

        def spy(problem, name=name, run=RUNGS[name].run):
            seen[name] = problem.config
            return run(problem)

        monkeypatch.setitem(RUNGS, name, replace(RUNGS[name], run=spy))
    for rung in "online", "auto":
        program.run(*program.random_inputs(), rung=rung)
    tiles = al.Product(block_q=64, block_kv=64)
    assert seen == {"online": al.Config(qk=tiles, pv=tiles), "cpu": al.Config()}
