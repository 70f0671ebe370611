"""What `fuse-broadcast` absorbs, what it leaves, and the bytes that this saves."""

import tracemalloc

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.dialects.iree import iree_spec
from attnladder.reference.ir.modules.reader import examples
from support.passes import assert_same_in_float64, ops, public

SMALL, LARGE = 4 * 512 * 8 * 128 * 2, 4 * 8 * 16 * 512 * 128 * 2  # K in f16, at 512 tokens


def inputs_of(program):
    (op,) = ops(program, iree_spec.ATTENTION)
    return iree_spec.operands(op)


def test_k_and_v_stay_at_their_small_shape():
    program, _ = public("core/fp8_broadcast")
    fused = program.opt("fuse-broadcast")
    assert not fused.notes
    for widened, argument in zip(inputs_of(fused)[1:3], ("%arg1", "%arg2"), strict=True):
        assert str(widened.type) == "tensor<4x?x8x128xf16>"
        assert widened.producer.operands[0].name == argument
    assert len(ops(fused, "linalg.generic")) == len(ops(fused, "arith.extf")) == 2


def test_the_bytes_of_each_choice():
    program, _ = public("core/fp8_broadcast")
    better, worse = (program.opt(f"fuse-broadcast{{into={x}}}") for x in ("attention", "producer"))
    assert sorted(program.materialised(512).values()) == [SMALL, SMALL, LARGE, LARGE]
    assert better.materialised(512) == {"%k": SMALL, "%v": SMALL}
    assert worse.materialised(512) == {"%k_bcast": LARGE, "%v_bcast": LARGE}
    assert list(worse.opt("fuse-broadcast").materialised(512).values()) == [SMALL, SMALL]


@pytest.mark.slow
@pytest.mark.parametrize("passes", ["", "fuse-broadcast"])
def test_cpu_needs_under_32_mb_at_512_tokens(passes):
    program = public("core/fp8_broadcast")[0].opt(passes)
    types = [value.type for value in program.function.body.arguments]
    args = [np.zeros([n or 512 for n in type.shape], type.dtype) for type in types]
    tracemalloc.start()  # which sees the kernel's scratch too
    (out,) = program.run(*args, rung="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak - out.nbytes < 32e6


def test_a_broadcast_of_vs_only_last_axis_stays():
    program, _ = public("iree/fuse_dont_fuse_attention_with_broadcasted_away_n_dim")
    after = program.opt("fuse-broadcast")
    assert "linalg.generic stays: without it" in after.notes[0]
    assert str(after) == str(program)


def changed(old, new):
    text = examples()["fp8_cache"]
    assert old in text
    return al.parse(text.replace(old, new))


def test_a_size_read_from_the_broadcast_does_not_keep_it():
    measured = "%n = tensor.dim %k, %c2 : tensor<3x8x?x64xf16>\n%empty = tensor.empty(%n)"
    program = changed("%empty = tensor.empty(%queries)", measured)
    fused = program.opt("fuse-broadcast")
    assert list(fused.materialised()) == ["%k_wide", "%v_wide"]
    assert_same_in_float64(program, fused, program.random_inputs())


def test_no_loop_is_split_under_tile_sizes():
    tiles = "{lowering_config = #iree_gpu.lowering_config<{workgroup = [1, 1, 64, 0, 0, 0]}>}"
    program = changed("ins(%q, %k,", f"{tiles} ins(%q, %k,")
    after = program.opt("fuse-broadcast")
    assert ["tile sizes count the old ones" in note for note in after.notes] == [True, True]
    assert str(after) == str(program)


def test_named_ops_a_unit_axis_and_a_widening_after_the_broadcast():
    program = al.parse("""
    func.func @f(%q: tensor<2x3x4xf32>, %k: tensor<4x5xf16>, %v: tensor<1x5x6xf32>)
        -> tensor<2x3x6xf32> {
      %e0 = tensor.empty() : tensor<5x4xf16>
      %turned = linalg.transpose ins(%k : tensor<4x5xf16>) outs(%e0 : tensor<5x4xf16>)
          permutation = [1, 0]
      %e1 = tensor.empty() : tensor<2x5x4xf16>
      %repeated = linalg.broadcast ins(%turned : tensor<5x4xf16>) outs(%e1 : tensor<2x5x4xf16>)
          dimensions = [0]
      %e2 = tensor.empty() : tensor<2x5x4xf32>
      %wide = linalg.copy ins(%repeated : tensor<2x5x4xf16>) outs(%e2 : tensor<2x5x4xf32>)
          -> tensor<2x5x4xf32>
      %e3 = tensor.empty() : tensor<2x5x6xf32>
      %values = linalg.generic {iterator_types = ["parallel", "parallel", "parallel"],
          indexing_maps = [affine_map<(b, n, e) -> (0, n, e)>, affine_map<(b, n, e) -> (b, n, e)>]}
          ins(%v : tensor<1x5x6xf32>) outs(%e3 : tensor<2x5x6xf32>) {
      ^bb0(%in: f32, %unused: f32):
        linalg.yield %in : f32
      } -> tensor<2x5x6xf32>
      %scale = arith.constant 0.5 : f32
      %e4 = tensor.empty() : tensor<2x3x6xf32>
      %out = iree_linalg_ext.attention {indexing_maps = [
          affine_map<(b, m, n, d, e) -> (b, m, d)>, affine_map<(b, m, n, d, e) -> (b, n, d)>,
          affine_map<(b, m, n, d, e) -> (b, n, e)>, affine_map<(b, m, n, d, e) -> ()>,
          affine_map<(b, m, n, d, e) -> (b, m, e)>]}
          ins(%q, %wide, %values, %scale
              : tensor<2x3x4xf32>, tensor<2x5x4xf32>, tensor<2x5x6xf32>, f32)
          outs(%e4 : tensor<2x3x6xf32>) {
      ^bb0(%score: f32):
        iree_linalg_ext.yield %score : f32
      } -> tensor<2x3x6xf32>
      return %out : tensor<2x3x6xf32>
    }""")
    fused = program.opt("fuse-broadcast")
    assert [x.type.shape for x in inputs_of(fused)[1:3]] == [(4, 5), (5, 6)]
    assert fused.materialised() == {"%k_wide": 4 * 5 * 4}
    assert_same_in_float64(program, fused, program.random_inputs())
