"""The probes reach the sizes, and the combinations, at which real kernels change path."""

from itertools import combinations, product

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.options import OPTION_FEATURES, OPTIONS
from attnladder.reference.oracle.contract import FEATURES, declare
from attnladder.reference.oracle.probes import recipes
from attnladder.reference.oracle.probes.covering import covering_rows
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.strides import layouts_of


def test_a_covering_design_holds_every_pair_in_few_rows():
    factors = {name: range(count) for name, count in zip("abcde", (6, 5, 4, 2, 2), strict=True)}
    pairs = list(combinations(factors, 2))
    rows = list(covering_rows(factors, pairs, np.random.default_rng(0)))
    for one, other in pairs:
        assert {(row[one], row[other]) for row in rows} == {*product(factors[one], factors[other])}
    assert len(rows) < 45  # of 480 combinations


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("features", [["causal", "gqa"], FEATURES], ids=["two", "all"])
def test_groups_and_head_sizes_meet_long_rows(features, seed):
    contract = declare("f16", features=features)
    probes = [(each.shape(contract.limits), each) for each in recipes(contract, seed)]
    long = [shape for shape, _ in probes if shape.keys > 512]
    groups = {shape.heads // shape.k_heads for shape in long}
    assert groups >= {1, 2, 4, 8, 16}
    assert groups & {3, 5, 7}
    assert {shape.dim for shape in long} >= {32, 64, 80, 96, 128, 256}
    assert any(x.queries == x.keys == 1024 and "causal" in each.uses for x, each in probes)


def test_each_array_has_strides_of_its_own_and_lies_far_in():
    contract = declare("f16", features=FEATURES)
    layouts = [layouts_of(recipe.strides) for recipe in recipes(contract, 0)]
    for name in "q", "k", "v", "mask", "bias":
        assert {name: "sliced"} in layouts
        assert {each.get(name) for each in layouts} >= {"far", "far-heads", "far-rows"}


def test_every_count_passes_16_bits():
    contract = declare("f16", features=["paged"])
    shapes = [recipe.shape(contract.limits) for recipe in recipes(contract, 0)]
    for count in (x.queries for x in shapes), (x.pages for x in shapes):
        assert max(count) > 1 << 16
    assert max(shape.batch * shape.heads for shape in shapes) > 1 << 16
    assert max(shape.keys for shape in shapes) > 1 << 20


def test_a_pair_of_head_sizes_is_kept_together():
    contract = declare("f16", limits={"head_sizes": [64, (192, 128)]})
    shapes = [recipe.shape(contract.limits) for recipe in recipes(contract, 0)]
    assert {(shape.dim, shape.v_dim) for shape in shapes} == {(64, 64), (192, 128)}


def test_a_feature_without_values_is_refused_and_does_not_pass(monkeypatch):
    monkeypatch.setitem(FEATURES, "clip", ("clip",))
    with pytest.raises(al.RefusalError, match="no values for the feature 'clip'"):
        Recipe("new", uses={"clip": None}).case(declare("f32", features=["clip"]), 0)


def test_every_array_that_a_probe_passes_has_its_axes_in_the_table_of_options():
    uses = dict.fromkeys(OPTION_FEATURES)
    case = Recipe("all", uses=uses).case(declare("f32", features=FEATURES), 0)
    for name in case.arrays.keys() - {"q", "k", "v", "alibi"}:  # which has two forms
        assert len(OPTIONS[name].axes) == case.arrays[name].ndim, name


def test_rare_sizes_meet_the_paths_on_which_they_matter():
    contract = declare("f16", features=["causal", "mask", "paged"], limits={"page_multiple": 64})
    probes = [(each, each.shape(contract.limits)) for each in recipes(contract, 0)]
    assert any("mask" in x.uses and size.keys > 2**16 and size.queries > 32 for x, size in probes)
    assert any(size.page_size == 192 for _, size in probes)
    assert any(size.batch > 2**16 for _, size in probes)
    expanded = [(x, size) for x, size in probes if "expanded" in layouts_of(x.strides).values()]
    assert any("causal" in x.uses and size.queries % 128 == 1 for x, size in expanded)


def test_a_stretch_of_repeating_batches_keeps_its_answer():
    recipe = Recipe("wide", 2, 5, uses={"kv_len": None}, batch=11, period=3)
    whole = recipe.case(declare("f32", features=["kv_len"]), 0)
    for batches in range(4, 11), range(5, 7), range(2, 15):
        part = whole.select(batches=batches)
        exact = al.attention(part.q, part.k, part.v, rung="exact", **part.options)
        np.testing.assert_allclose(part.expected.out, exact)
