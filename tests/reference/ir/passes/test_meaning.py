"""No pass changes what a module computes."""

import pytest

import attnladder as al
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.passes.pipeline import PASSES
from support import shared_modules
from support.ir_equality import difference
from support.iree_modules import RandomModule
from support.passes import FLASH, Judge, assert_same_in_float64, ops, public


@pytest.mark.parametrize("name", ["core/fp8_broadcast", *shared_modules("iree", "iree-3.12")])
def test_each_pass_keeps_a_public_module_within_the_bound(name):
    program, args = public(name)
    judge = Judge(program, args)
    stage = judge.program
    for each in FLASH:
        stage, earlier = stage.opt(each), stage
        if stage.notes:
            assert difference(stage.function, earlier.function) is None
        else:
            judge.assert_within_bound(stage.run(*judge.args, rung="interpreter"))
    assert not ops(stage, iree_spec.ATTENTION) + ops(stage, iree_spec.ONLINE_ATTENTION)
    assert_same_in_float64(program, program.opt(*FLASH), args)


def test_the_judge_rejects_a_wrong_pass():
    program = al.load("tiny")
    judge = Judge(program, program.random_inputs())
    text = str(judge.program.opt(*FLASH))
    judge.assert_within_bound(al.parse(text).run(*judge.args, rung="interpreter"))
    wrong = al.parse(text.replace("1.442695", "1.4428"))
    with pytest.raises(AssertionError, match="times its bound"):
        judge.assert_within_bound(wrong.run(*judge.args, rung="interpreter"))


@pytest.mark.parametrize("seed", range(25))
def test_any_maps_masks_regions_and_dynamic_sizes(seed):
    module = RandomModule(seed)
    stage = module.program
    assert_same_in_float64(stage, stage.opt("fuse-broadcast{into=producer}"), module.arrays)
    for each in FLASH:
        stage = stage.opt(each)
        assert_same_in_float64(module.program, stage, module.arrays)


@pytest.mark.parametrize("last", PASSES)
@pytest.mark.parametrize(
    "first", ["to-online", "to-online,decompose", "to-online,tile{block_kv=8},decompose"]
)
def test_any_pass_may_follow_others_in_the_same_call(first, last):
    program = al.load("tiny")
    assert str(program.opt(first, last)) == str(program.opt(first).opt(last))
