import json

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.files import load_arrays, save_arrays
from attnladder.reference.oracle.contract import FEATURES, declare
from attnladder.reference.oracle.probes.draft import Recipe
from attnladder.reference.oracle.strides import FAR_AXES, INT32_RANGE, LAYOUTS, lay_out
from support.cases import qkv


@pytest.fixture
def case():
    contract = declare("bf16", "e4m3fnuz", FEATURES, "iree")
    uses = {name: None for name in FEATURES if FEATURES[name]} | {"window": (3, None)}
    return Recipe(
        "all", uses=uses, batch=2, strides={"k": "sliced", "mask": "far"}, twice=True
    ).case(contract, 0)


def test_a_case_survives_the_file(case, tmp_path):
    case.save(tmp_path / "case.npz")
    loaded = al.Case.load(tmp_path / "case.npz")
    for before, after in (case, loaded), (case.earlier, loaded.earlier):
        assert (after.precision, after.strides) == (before.precision, before.strides)
        values = [
            {**each.options, "q": each.q, "k": each.k, "v": each.v} for each in (before, after)
        ]
        assert values[0].keys() == values[1].keys()
        for name, value in values[0].items():
            assert type(values[1][name]) is type(value)
            np.testing.assert_array_equal(values[1][name], value, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3, and the newest known is 2"),
        ({"strides": "odd"}, "unknown"),
        ({"dtypes": {}}, "lacks 'q'"),
        ({"options": {"dropout": 1}}, "dropout"),
        ({"precision": []}, "cannot be read"),
    ],
)
def test_a_damaged_file_is_refused(case, tmp_path, change, message):
    path = tmp_path / "case.npz"
    case.save(path)
    arrays = load_arrays(path)
    record = json.dumps(json.loads(arrays["case"].tobytes()) | change)
    save_arrays(path, {**arrays, "case": np.frombuffer(record.encode(), np.uint8)})
    with pytest.raises(ValueError, match=message):
        al.Case.load(path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_keep_the_values_and_fit_the_limits_that_allow_them(layout):
    q = qkv(batch=3)[0] ** (layout != "scalar")  # that one needs equal values
    view = lay_out(q, layout)
    np.testing.assert_array_equal(view, q)
    assert view.flags.c_contiguous or "contiguous" not in LAYOUTS[layout]
    assert (view.strides[3] == 4) == ("rows" in LAYOUTS[layout])
    reaches = [(size - 1) * stride // 4 for size, stride in zip(q.shape, view.strides, strict=True)]
    far_axes = [axis for axis, reach in enumerate(reaches) if reach >= INT32_RANGE]
    assert far_axes == ([FAR_AXES[layout]] if layout in FAR_AXES else [])


def test_a_file_of_version_1_still_opens(tmp_path):
    q, k, v = qkv()
    record = {
        "version": 1,
        "name": "old",
        "strides": "bshd",
        "convention": None,
        "statistical": False,
        "judges_empty_rows": True,
        "dtypes": dict.fromkeys("qkv", "f32"),
        "options": {"window": [2, None], "past_len": 1},
        "precision": {"probs": "f16", "logit_roundings": 2},
        "earlier": None,
    }
    text = np.frombuffer(json.dumps(record).encode(), np.uint8)
    np.savez(tmp_path / "old.npz", q=q, k=k, v=v, case=text)
    assert al.Case.load(tmp_path / "old.npz").layouts == dict.fromkeys("qkv", "bshd")
    assert al.replay(al.attention, tmp_path / "old.npz").verdict == "pass"


def test_a_part_of_a_case_has_that_part_of_its_answer(case):
    part = case.select(batches=[1], queries=range(3, 9))
    np.testing.assert_allclose(part.expected.out, case.expected.out[1:, :, 3:9], atol=1e-12)
