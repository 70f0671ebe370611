"""What `to-online`, `tile` and `decompose` make, and where `decomposition_config` goes."""

import numpy as np
import pytest

import attnladder as al
from attnladder.climb import climb
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.dialects.iree.lowering_config import config_of
from attnladder.reference.ir.dialects.upstream import linalg
from attnladder.reference.ir.modules.reader import examples
from attnladder.rungs import RUNGS
from support.passes import FLASH, assert_same_in_float64, ops, public

NATIVE, VIRTUAL = "MFMA_F32_16x16x32_F8E4M3FNUZ", "VMFMA_F32_16x16x32_F8E4M3FNUZ"


def key_tiles(program):
    (op,) = ops(program, iree_spec.ONLINE_ATTENTION)
    return iree_spec.operands(op).k.type.shape


@pytest.mark.parametrize(("block_kv", "keys"), [(1, 1), (8, 8), (5, None), (1000, 32)])
def test_a_tile_is_static_unless_the_last_is_short(block_kv, keys):
    program = al.load("tiny")
    tiled = program.opt("to-online", f"tile{{block_kv={block_kv}}}")
    assert key_tiles(tiled) == (keys, 8)
    assert_same_in_float64(program, tiled, program.random_inputs())


@pytest.mark.parametrize(("block_kv", "tile"), [(64, (None, 32)), (32, (1, 32)), (8, (1, 8))])
def test_pages_are_tiled_whole_where_they_fit(block_kv, tile):
    program, _ = public("iree/unit_online_attention_unit_m_dim")
    assert key_tiles(program.opt(f"tile{{block_kv={block_kv}}}"))[:2] == tile


def test_no_keys_leave_the_state_as_it_was():
    program, _ = public("iree/unit_online_attention_unit_m_dim")
    args = program.random_inputs(dims=0)
    results = program.opt("tile,decompose").run(*args, rung="interpreter")
    assert all((result == state).all() for result, state in zip(results, args[-3:], strict=True))


def test_tiling_bounds_the_scores():
    def scores(passes, keys):
        return al.load("fp8_cache").opt(passes).materialised([100, keys, keys])["%zeros"]

    assert scores("to-online,decompose", 10**6) == 3 * 8 * 100 * 10**6 * 4
    assert scores("to-online,tile,decompose", 10**9) == 3 * 8 * 100 * 64 * 4


def test_passes_reach_a_function_that_is_called():
    types = "tensor<4x8xf32>, tensor<32x8xf32>, tensor<32x8xf32>"
    caller = f"""
    func.func @main(%q: tensor<4x8xf32>, %k: tensor<32x8xf32>) -> tensor<4x8xf32> {{
      %once = call @tiny(%q, %k, %k) : ({types}) -> tensor<4x8xf32>
      %twice = call @tiny(%once, %k, %k) : ({types}) -> tensor<4x8xf32>
      return %twice : tensor<4x8xf32>
    }}"""
    program = al.parse(examples()["tiny"] + caller, func="main")
    before, flash = str(program), program.opt(*FLASH)
    assert (flash.name, str(flash).count("scf.for")) == ("main", 1)
    assert str(program) == before
    assert_same_in_float64(program, flash, program.random_inputs())


def test_the_config_is_kept_and_lands_on_the_two_contractions_alone():
    program, _ = public("iree/cfg_attention")
    config = iree_spec.decomposition_config(*ops(program, iree_spec.ATTENTION))
    assert set(config) == {iree_spec.QK_ATTRS, iree_spec.PV_ATTRS, "z"}
    for passes in "to-online", "to-online,tile":
        assert (
            iree_spec.decomposition_config(*ops(program.opt(passes), iree_spec.ONLINE_ATTENTION))
            == config
        )

    everything = list(program.opt(*FLASH).function.body.walk())
    generics = (op for op in everything if op.name == linalg.GENERIC and len(op.operands) == 3)
    qk, pv = (op for op in generics if "reduction" in linalg.iterator_types(op))
    for name, owners in {
        "y": [qk],
        "x": [pv],
        **{key: [] for key in [*config, iree_spec.CONFIG]},
    }.items():
        assert [op for op in everything if name in op.attributes] == owners


def config_with(*changes):
    text = examples()["fp8_mfma"]
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return config_of(*ops(al.parse(text), iree_spec.ATTENTION))


def test_the_example_names_its_instructions_and_tiles():
    qk, pv = (al.Product(instruction=name, block_q=64, block_kv=64) for name in (NATIVE, VIRTUAL))
    assert config_with() == al.Config(qk=qk, pv=pv)


def test_the_example_names_one_rung():
    program = al.load("fp8_mfma")
    ((_, problem),) = climb(program, program.random_inputs(), top="online").attentions
    assert [name for name, rung in RUNGS.items() if not rung.refusal(problem)] == ["hip-vmfma-fp8"]


def test_tile_sizes_may_stand_in_a_products_attributes():
    no_own = "{lowering_config = #tiles}", ""
    in_qk = (
        "#qk = #iree_gpu.lowering_config<{",
        "#qk = #iree_gpu.lowering_config<{workgroup = [1, 16, 32, 0], ",
    )
    in_pv = (
        "#pv = #iree_gpu.lowering_config<{",
        "#pv = #iree_gpu.lowering_config<{reduction = [0, 0, 128, 0], ",
    )
    found = [config_with(no_own, *changes) for changes in ([], [in_qk], [in_pv], [in_qk, in_pv])]
    assert [(x.block_q, x.block_kv) for x in found] == [
        (None, None),
        (16, 32),
        (None, 128),
        (16, None),
    ]


def test_an_unknown_instruction_is_no_hint():
    config = config_with((f"<{NATIVE}", "<WMMAR4_F32_16x16x16_F8E4M3FN"))
    assert (config.qk.instruction, config.pv.instruction) == (None, VIRTUAL)


def test_tile_takes_its_size_from_the_op():
    program = al.parse(examples()["fp8_mfma"].replace("[0, 0, 64, 0, 0]", "[0, 0, 32, 0, 0]"))
    assert key_tiles(program.opt("to-online,tile")) == (2, 32, 64)
    assert key_tiles(program.opt("to-online,tile{block_kv=16}")) == (2, 16, 64)


IN_WORKGROUPS = """
  %attention = scf.forall (%row) in (4) shared_outs(%shared = %result) -> (tensor<4x8xf32>) {
    %one = tensor.extract_slice %q[%row, 0] [1, 8] [1, 1] : tensor<4x8xf32> to tensor<1x8xf32>
    %out = iree_linalg_ext.attention
        <{indexing_maps = [#q_map, #k_map, #v_map, #scale_map, #out_map]}>
        ins(%one, %k, %v, %scale : tensor<1x8xf32>, tensor<32x8xf32>, tensor<32x8xf32>, f32)
        outs(%one : tensor<1x8xf32>) -> tensor<1x8xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %out into %shared[%row, 0] [1, 8] [1, 1]
          : tensor<1x8xf32> into tensor<4x8xf32>
    }
  }
  return %attention : tensor<4x8xf32>
}
"""


def test_the_passes_work_inside_a_forall():
    tiny = al.load("tiny")
    program = al.parse(str(tiny).partition("  %attention")[0] + IN_WORKGROUPS)
    args = tiny.random_inputs()
    for each in "to-online", "tile{block_kv=8}", "decompose":
        program = program.opt(each)
        assert not program.notes
        np.testing.assert_allclose(program.run(*args), tiny.run(*args), atol=1e-5)
