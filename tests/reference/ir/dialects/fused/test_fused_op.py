"""The fused op as text, and the layouts that it is written in."""

import math

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.ir.dialects.fused import layouts
from attnladder.reference.ir.modules.module_printer import to_text
from support.ir_equality import difference
from support.lifting import lifted_problem
from support.linalg_attention import ALIBI, generics, score_region

BY_HAND = """
func.func @f(%q: tensor<?x24xf32>, %k: tensor<2x7x4xf32>, %past: i32) -> tensor<6x?x4xf32> {
  %out = attnladder.attention "b=6 m=? n=7 d=4 e=4"
      query %q "m (b d)"
      key %k "b/3 n d"
      value %k "b%2 n e"
      causal -1 plus %past
      -> out "b m e"
      : (tensor<?x24xf32>, tensor<2x7x4xf32>, tensor<2x7x4xf32>, i32) -> tensor<6x?x4xf32>
  return %out : tensor<6x?x4xf32>
}"""


def test_it_means_what_it_says():
    program = al.parse(BY_HAND)
    q, k, _ = program.random_inputs(dims=3)
    heads = q.reshape(1, 3, 6, 4).swapaxes(1, 2)
    expected = al.attention(
        heads, k[None], np.tile(k, (1, 3, 1, 1)), scale=1, causal=True, past_len=2, rung="exact"
    )
    np.testing.assert_allclose(program.run(q, k, 3, rung="exact")[0], expected[0], atol=1e-14)
    lifted_problem(program, q, k, 3)


@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.parametrize("source", ["prefix_cache", "fp8_cache", "fp8_mfma", "generics", "online"])
def test_it_prints_and_parses_back(source, generic):
    texts = {"generics": generics("bmn"), "online": score_region(*ALIBI, online=True)}
    program = al.parse(texts[source]) if source in texts else al.load(source)
    again = al.parse(to_text(program.lifted.function, generic=generic))
    assert difference(again.function, program.lifted.function) is None
    arguments = program.random_inputs(dims=3)
    np.testing.assert_array_equal(again.run(*arguments), program.run(*arguments))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b=6", "x=6", "must name a new loop"),
        ("b/3", "b/0", "is not a loop, or a part of one"),
        ("b/3", "b/2", "is not a layout of %k"),
        ('"b/3 n d"', '"b/3 n e"', "`key` cannot run over loop e"),
        ("key", "value", "value"),
        ("causal -1 plus", "plus", "`plus` must follow"),
        ("causal -1", "sideways", "an input such as `query`"),
        ("-> out", "-> lse", "cannot run over loop e"),
        ("e=4", "e=4 b1=?", "length of loop b1"),
        ('"b m e"', '"b m e" {config = 3}', "is not a Config"),
        ('"b m e"', '"b m e" {max_offset = "x"}', "must be a positive number"),
    ],
)
def test_a_malformed_one_is_refused(old, new, message):
    with pytest.raises(al.IRError, match=message):
        al.parse(BY_HAND.replace(old, new))


def test_a_layout_follows_reshapes_as_numpy_does():
    rng, sizes, followed = np.random.default_rng(0), {"b": 12, "m": 4, "n": 6}, 0
    numbered = np.arange(math.prod(sizes.values())).reshape(*sizes.values())
    for _ in range(300):
        array, layout = numbered, tuple(map(layouts.whole, sizes, sizes.values()))
        for _ in range(3):
            order = rng.permutation(array.ndim)
            cuts = np.split(rng.permutation([2] * 5 + [3] * 2), np.sort(rng.integers(8, size=3)))
            shape = tuple(int(cut.prod()) for cut in cuts)
            array = array.transpose(order).reshape(shape)
            layout = layouts.regrouped(layouts.factors(layout[axis] for axis in order), shape)
            if layout is None:
                break
            followed += 1
            assert layouts.from_text(layouts.to_text(layout, sizes), sizes) == layout
            arranged = layouts.arranged(array, layout, list(sizes), sizes)
            np.testing.assert_array_equal(arranged.reshape(numbered.shape), numbered)
            np.testing.assert_array_equal(layouts.laid_out(numbered, layout, "bmn", sizes), array)
    assert followed > 100
