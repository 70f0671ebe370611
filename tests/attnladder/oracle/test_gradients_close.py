"""The bound of the gradients, through `assert_gradients_close`."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import BF16, E4M3FN, F16, F32, F64
from attnladder.reference.oracle.mistakes.flash_backward import FlashBackward
from support.cases import qkv
from support.kernels import related_tokens, sums_rounded_probs
from support.training import both_passes, training_case

must_be_decided = pytest.mark.filterwarnings("error::attnladder.UndeterminedWarning")
may_be_undetermined = pytest.mark.filterwarnings("ignore::attnladder.UndeterminedWarning")


def call(dtype=F32, heads=2, queries=40, keys=70, dim=32):
    q, k, v = qkv(heads, queries, keys, dim, dtype=dtype)
    return np.random.default_rng(1).standard_normal(q.shape).astype(dtype), q, k, v


def flash_gradients(grad_out, q, k, v, **options):
    """Both passes round P to Q's dtype, and the backward rounds dS too."""
    out, lse = sums_rounded_probs(q, k, v, return_lse=True, **options)
    return FlashBackward()(grad_out, q, k, v, out, lse, **options)


@may_be_undetermined
@pytest.mark.parametrize("rung", ["exact", "online"])
def test_a_rung_passes_with_every_option(rung):
    for seed in range(12):
        arrays, options, extras = training_case(seed)
        options = {name: value for name, value in options.items() if name != "out_dtype"}
        grads = both_passes(rung, *arrays, **options, **extras)
        stage = F64 if rung == "exact" else F32
        precision = al.Precision(
            accumulator=stage, probs=stage, output=F64 if rung == "exact" else None
        )
        al.assert_gradients_close(grads, *arrays, precision=precision, **options, **extras)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
@must_be_decided
def test_each_gradient_is_decided_and_a_small_error_in_it_fails(name, dtype):
    arrays = call(dtype, queries=12)
    bias = np.random.default_rng(2).standard_normal((12, 70)).astype(dtype)
    options = {"wrt": (name,), "bias": bias, "sinks": F32.type([3, 4]), "softcap": 4.0}
    (gradient,) = both_passes("online", *arrays, **options)
    al.assert_gradients_close([gradient], *arrays, **options)
    factor = {F32: 1.001, F16: 1.05, BF16: 1.4}[dtype]
    with pytest.raises(AssertionError, match=rf"d{name}\[.*times its bound"):
        al.assert_gradients_close([gradient * factor], *arrays, **options)


@may_be_undetermined
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("kind", [1, 2, "text", "values are keys", "opposite halves"])
def test_a_flash_kernel_passes_where_roundings_are_related(kind, dtype):
    q, k, v = (x.astype(dtype) for x in related_tokens(kind, np.random.default_rng(0), keys=700))
    for queries, keys in (q, k), (k, q):  # the sums run over both
        values = v[:, :, : keys.shape[2]]
        for grad_out in np.ones_like(queries), queries:
            arrays = grad_out, queries, keys, values
            al.assert_gradients_close(flash_gradients(*arrays), *arrays)


@must_be_decided
def test_a_causal_call_of_a_usual_size_is_decided_in_bf16():
    arrays = call(BF16, heads=1, queries=1024, keys=1024, dim=64)
    al.assert_gradients_close(flash_gradients(*arrays, causal=True), *arrays, causal=True)


def test_gradients_that_could_not_have_failed_warn():
    arrays, bias = call(), np.full((1, 1), np.finfo(F32).min)  # swallows every score
    zeros = [np.zeros_like(x) for x in arrays[1:]]
    with pytest.warns(al.UndeterminedWarning, match="100% of a head's dq"):
        al.assert_gradients_close(zeros, *arrays, bias=bias)


@must_be_decided
def test_a_hidden_key_must_get_exactly_zero_and_is_named_in_the_caller_s_layout():
    arrays = [x.swapaxes(1, 2).copy() for x in call()]
    arrays[2][:, 60:] = arrays[3][:, 60:] = np.nan
    options = {"layout": "bshd", "kv_len": 60}
    dq, dk, dv = both_passes("online", *arrays, **options)
    al.assert_gradients_close((dq, dk, dv), *arrays, **options)
    dk[0, 65, 1, 3] = 1e-20
    with pytest.raises(AssertionError, match=r"dk\[0, 65, 1, 3\]"):
        al.assert_gradients_close((dq, dk, dv), *arrays, **options)


@pytest.mark.parametrize("poisoned", range(4))
def test_nan_in_a_visible_input_never_passes(poisoned):
    arrays = call()
    grads = both_passes("online", *arrays)
    arrays[poisoned][0, 0, 0, 0] = np.nan
    with pytest.raises(AssertionError, match="the inputs hold NaN"):
        al.assert_gradients_close(grads, *arrays)


def test_bad_arguments_are_named():
    grad_out, *operands = arrays = call()
    grads = both_passes("online", *arrays)
    with pytest.raises(al.ArgumentError, match="grads holds 2 arrays"):
        al.assert_gradients_close(grads[:2], *arrays)
    with pytest.raises(al.ArgumentTypeError, match="grads must be a tuple"):
        al.assert_gradients_close(grads[0], *arrays, wrt=("q",))
    with pytest.raises(al.ArgumentError, match="grad_out has shape"):
        al.assert_gradients_close(grads, grad_out[:, :1], *operands)
    with pytest.raises(al.ArgumentError, match="no bias was given"):
        al.assert_gradients_close(grads[:1], *arrays, wrt=("bias",))
    with pytest.raises(al.RefusalError, match="e4m3fn"):
        al.assert_gradients_close(grads, grad_out, *(x.astype(E4M3FN) for x in operands))
    with pytest.raises(AssertionError, match="dq has shape"):
        al.assert_gradients_close(grads[::-1], *arrays)
