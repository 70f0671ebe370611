"""`attention_backward` on the host's rungs: what each must do, and the errors."""

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.formats import E4M3FN, F16, F32
from attnladder.rungs import RUNGS
from support.cases import normal, qkv
from support.training import assert_matches, assert_right, both_passes, training_case

HOST_RUNGS = ["exact", "online", "cython-tiled", "cpu"]
every_rung = pytest.mark.parametrize("rung", HOST_RUNGS)


def operands(*sizes, **more):
    q, k, v = qkv(*sizes, **more)
    return normal(np.random.default_rng(1), q.shape, q.dtype), q, k, v


@pytest.mark.parametrize("rung", HOST_RUNGS[1:])
@pytest.mark.parametrize("first_seed", [0, 30])
def test_random_calls_are_within_the_bound_and_match_the_rung_below(rung, first_seed):
    for seed in range(first_seed, first_seed + 30):
        print("seed", seed)
        arrays, options, extras = training_case(seed)
        results = al.attention(*arrays[1:], return_lse=True, rung=rung, **options)
        found, below = (
            al.attention_backward(*arrays, *results, rung=name, **options, **extras)
            for name in (rung, HOST_RUNGS[HOST_RUNGS.index(rung) - 1])
        )
        assert_right(found, arrays, options, extras)
        assert_matches(found, below)


@every_rung
@pytest.mark.parametrize("padding", [-1e4, -1e7, -1e9, np.finfo(F32).min])
@pytest.mark.parametrize("sink", [None, 0.5, "padded"])
def test_a_row_that_a_finite_bias_pads_keeps_probabilities_that_sum_to_one(rung, padding, sink):
    _, q, k, v = operands(1, 70, 100, 16)
    bias = np.zeros((70, 100), F32)
    bias[::3], bias[1, 50:] = padding, padding
    options = {
        "bias": bias,
        "sinks": sink and np.array([padding if sink == "padded" else sink], F32),
    }
    wrt = ("v", "sinks") if sink else ("v",)
    # With V all ones and a grad_out of 1 in one column, the gradient of V sums the probabilities.
    grad_out, v = np.zeros_like(q), np.ones_like(v)
    grad_out[..., 0] = 1
    grad_v, *grad_sink = both_passes(rung, grad_out, q, k, v, wrt=wrt, **options)
    weight_of_keys = al.attention(q, k, v, rung=rung, **options)[..., 0].astype(float)
    assert grad_v.sum() == pytest.approx(weight_of_keys.sum(), rel=1e-5)
    if sink:
        expected = -(weight_of_keys * (1 - weight_of_keys)).sum()
        assert grad_sink[0][0] == pytest.approx(expected, rel=1e-4)


@every_rung
@pytest.mark.parametrize("offset", [0, -2000])
def test_blocks_of_keys_with_the_lse_of_all_give_their_shares(rung, offset):
    grad_out, q, k, v = operands(2, 40, 150, 16)
    options = {"bias": np.float32(offset), "rung": rung}
    out, lse = al.attention(q, k, v, return_lse=True, **options)
    whole = al.attention_backward(grad_out, q, k, v, out, lse, **options)
    parts = [
        al.attention_backward(grad_out, q, k[:, :, keys], v[:, :, keys], out, lse, **options)
        for keys in (slice(70), slice(70, None))
    ]
    grad_q, grad_k, grad_v = zip(*parts, strict=True)
    joined = sum(grad_q), np.concatenate(grad_k, 2), np.concatenate(grad_v, 2)
    for actual, expected in zip(joined, whole, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4 if offset else 1e-6)


@every_rung
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_hidden_keys_and_empty_rows_give_exactly_zero_and_change_nothing(rung, softcap):
    grad_out, q, k, v = operands(2, 40, 90, 16)
    mask, bias = np.ones((40, 90), bool), np.zeros((40, 90), F32)
    mask[:, 30], mask[7], bias[:, 31], bias[8] = False, False, -np.inf, -np.inf
    grad_lse = np.ones(q.shape[:3], F32)
    options = {"window": (5, 30), "past_len": 15, "kv_len": 70, "mask": mask, "bias": bias}
    options |= {"softcap": softcap, "grad_lse": grad_lse, "wrt": ("q", "k", "v", "bias")}
    clean = both_passes(rung, grad_out, q, k, v, **options)
    unused, empty = np.r_[:10, 70:90], [7, 8]
    k[:, :, unused] = v[:, :, unused] = np.nan
    v[:, :, 30:32] = 1e38  # hidden and finite, though grad_out @ v.T overflows
    q[:, :, empty] = grad_out[:, :, empty] = grad_lse[:, :, empty] = np.nan
    grad_q, grad_k, grad_v, grad_bias = dirty = both_passes(rung, grad_out, q, k, v, **options)
    for actual, expected in zip(dirty, clean, strict=True):
        np.testing.assert_array_equal(actual, expected)
    hidden = [*unused, 30, 31]
    zeros = grad_q[:, :, empty], grad_k[:, :, hidden], grad_v[:, :, hidden], grad_bias[:, hidden]
    assert not any(part.any() for part in (*zeros, grad_bias[empty]))
    assert grad_k[:, :, 32:70].all()


@every_rung
@pytest.mark.parametrize("spoiled", range(4))
def test_nan_in_what_is_visible_shows(rung, spoiled):
    arrays = operands(1, 40, 40, 16)
    arrays[spoiled][0, 0, 3, 5] = np.nan
    grad_q, grad_k, _ = both_passes(rung, *arrays, causal=True)
    assert np.isnan(grad_q[0, 0, 3]).all()
    assert np.isnan(grad_k[0, 0, 3]).all()


@every_rung
def test_the_results_of_exact_serve_any_rung(rung):
    grad_out, q, k, v = operands(dtype=F16)
    out, lse = al.attention(q, k, v, return_lse=True, rung="exact")
    found = al.attention_backward(grad_out.astype(float), q, k, v, out, lse, rung=rung)
    for actual, expected in zip(found, both_passes("exact", grad_out, q, k, v), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"out": np.zeros((1, 2, 5, 7), F32)},
            al.ArgumentError,
            r"^out has shape .*\(1, 2, 5, 8\)",
        ),
        ({"grad_out": np.zeros((1, 5, 2, 8), F32)}, al.ArgumentError, "^grad_out has shape"),
        ({"grad_out": np.zeros((1, 2, 5, 8), int)}, al.ArgumentTypeError, "^grad_out has dtype"),
        ({"lse": np.zeros((1, 5, 2), F32)}, al.ArgumentError, "^lse has shape"),
        ({"lse": np.zeros((1, 2, 5), F16)}, al.ArgumentTypeError, "^lse is f16"),
        ({"lse": None}, al.ArgumentTypeError, "^lse has dtype"),
        ({"grad_lse": np.zeros(5, F32)}, al.ArgumentError, "^grad_lse has shape"),
        ({"wrt": ("q", "bias")}, al.ArgumentError, "no bias was given"),
        ({"wrt": ("sinks",)}, al.ArgumentError, "no sinks was given"),
        ({"wrt": ("mask",)}, al.ArgumentError, "wrt names 'mask'; choose"),
        ({"wrt": ("q", "q")}, al.ArgumentError, "twice"),
        ({"wrt": ()}, al.ArgumentError, "wrt is empty"),
        ({"wrt": "bias"}, al.ArgumentTypeError, "wrt must be a tuple"),
        ({"k_descale": 2.0}, al.RefusalError, "takes no k_descale. These can: none"),
        ({"v": np.zeros((1, 2, 9, 8), E4M3FN)}, al.RefusalError, "takes no e4m3fn"),
        ({"dropout_p": 0.1}, al.ArgumentTypeError, "dropout_p"),
    ],
)
def test_an_error_names_its_cause(change, error, message):
    given = dict(zip(("grad_out", "q", "k", "v"), operands(), strict=True))
    given |= {"out": given["grad_out"], "lse": np.zeros((1, 2, 5), F32)}
    with pytest.raises(error, match=message):
        al.attention_backward(**given | change)


@pytest.mark.parametrize("rung", [name for name, rung in RUNGS.items() if not rung.backward])
def test_a_rung_without_a_backward_pass_refuses_by_name(rung):
    grad_out, q, k, v = operands()
    with pytest.raises(al.RefusalError, match=f"'{rung}'.* no backward pass. These can: exact"):
        al.attention_backward(grad_out, q, k, v, grad_out, np.zeros((1, 2, 5), F32), rung=rung)
