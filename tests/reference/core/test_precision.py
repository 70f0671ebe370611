import pytest

from attnladder.reference.core.formats import BF16, E4M3FN, E4M3FNUZ, F16, F32, F64
from attnladder.reference.core.precision import Precision, as_precision
from attnladder.reference.problem import Problem
from support.cases import qkv


@pytest.mark.parametrize(
    ("dtype", "accumulator", "probs_scale", "output"),
    [(F64, F64, 1, F64), (BF16, F32, 1, BF16), (E4M3FN, F32, 256, F16), (E4M3FNUZ, F32, 128, F16)],
)
def test_defaults_are_those_of_a_flash_kernel(dtype, accumulator, probs_scale, output):
    assert Precision().resolve(Problem(*qkv(dtype=dtype))) == Precision(
        logits=accumulator,
        softmax=accumulator,
        probs=dtype,
        probs_scale=probs_scale,
        accumulator=accumulator,
        output=output,
    )


def test_it_may_be_given_as_a_dict_or_a_preset():
    assert as_precision({"logits": "bf16"}, F16, F16) == Precision(logits=BF16)
    assert as_precision("iree", F16, F16).query == F16
    assert as_precision("iree", E4M3FN, E4M3FN).query is None


@pytest.mark.parametrize(
    ("declared", "error", "message"),
    [
        ("f16", ValueError, "the presets are iree, onnxruntime"),
        (16, TypeError, "must be a Precision"),
        ({"probs": "int8"}, TypeError, "precision.probs is int8"),
        ({"probs_scale": 0}, ValueError, "must be positive"),
        ({"probs": "e4m3fnuz", "probs_scale": 256}, ValueError, "ends at 240"),
    ],
)
def test_bad_precisions_are_refused(declared, error, message):
    with pytest.raises(error, match=message):
        as_precision(declared, F32, F32).resolve(Problem(*qkv()))
