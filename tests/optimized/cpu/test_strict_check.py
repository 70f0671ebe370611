"""`cpu` against the oracle at its strictest."""

from functools import partial

import pytest

import attnladder as al
from attnladder.reference.oracle.contract import USUAL_FEATURES

FORMATS = ["f32", "f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "kv_dtype"), [*((name, None) for name in FORMATS), ("f32", "bf16"), ("f16", "e4m3fn")]
)
def test_every_feature_in_every_format(dtype, kv_dtype, share_of_probes):
    share_of_probes(1 if (dtype, kv_dtype) == ("bf16", None) else 7)
    report = al.check(
        partial(al.attention, rung="cpu"),
        dtype=dtype,
        kv_dtype=kv_dtype,
        features=USUAL_FEATURES,
        precision=al.Precision(probs="f32"),
        strict=True,
    )
    report.raise_if_failed()
