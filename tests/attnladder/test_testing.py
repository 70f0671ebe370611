import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import BF16, F16, F32
from support.cases import qkv


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize(("error", "words"), [(1e-4, "times its bound"), (np.nan, "is nan")])
def test_the_worst_element_is_named_in_the_caller_s_layout(layout, error, words):
    arrays = [array if layout == "bhsd" else array.swapaxes(1, 2) for array in qkv(3)]
    out = al.attention(*arrays, layout=layout)
    al.assert_attention_close(out, *arrays, layout=layout)
    out[0, 1, 2, 7] += error
    with pytest.raises(AssertionError, match=rf"out\[0, 1, 2, 7\].*{words}"):
        al.assert_attention_close(out, *arrays, layout=layout)


def test_lse_is_judged_in_the_dtype_that_it_comes_in():
    out, lse = al.attention(*qkv(), return_lse=True)
    al.assert_attention_close(out, *qkv(), lse=lse.astype(BF16))
    with pytest.raises(AssertionError, match=r"lse\["):
        al.assert_attention_close(out, *qkv(), lse=lse.astype(BF16).astype(F32))


def test_a_widened_result_keeps_the_tolerance_of_its_inputs():
    arrays = qkv(dtype=F16)
    widened = al.attention(*arrays).astype(F32)
    al.assert_attention_close(widened, *arrays, precision=al.Precision(probs=F32))
    with pytest.raises(AssertionError):
        al.assert_attention_close(widened, *arrays, precision=al.Precision(probs=F32, output=F32))


def test_a_wrong_shape_fails_and_is_not_broadcast():
    with pytest.raises(AssertionError, match="has shape"):
        al.assert_attention_close(al.attention(*qkv())[:, :1], *qkv())


def test_nan_in_the_inputs_never_passes():
    q, k, v = qkv()
    v[0, 0, 0] = np.nan
    with pytest.raises(AssertionError, match="the inputs hold NaN"):
        al.assert_attention_close(al.attention(q, k, v), q, k, v)
