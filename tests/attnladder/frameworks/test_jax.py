"""`attention` under JAX's transformations."""

from functools import partial

import numpy as np
import pytest

import attnladder as al
from attnladder import adapters
from support import peer
from support.cases import qkv
from support.training import both_passes, training_case

jax = peer("jax")


def assert_close(found, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), found, expected)


@pytest.mark.parametrize("seed", range(12))
def test_a_pullback_gives_the_bits_of_attention_backward(seed):
    (grad_out, *arrays), options, extras = training_case(seed)
    given = dict(zip("qkv", arrays, strict=True)) | options
    traced = {name: jax.numpy.asarray(x) for name, x in given.items() if isinstance(x, np.ndarray)}
    given |= {name: np.asarray(x) for name, x in traced.items()}  # JAX has narrowed any f64
    expected = both_passes("auto", grad_out, **given, **extras)

    def gradients(traced):
        def results(*wanted):
            varied = dict(zip(extras["wrt"], wanted, strict=True))
            out, lse = al.attention(**given | traced | varied, return_lse=True)
            return (out, lse) if "grad_lse" in extras else out

        _, pull_back = jax.vjp(results, *(traced[name] for name in extras["wrt"]))
        return pull_back((grad_out, extras["grad_lse"]) if "grad_lse" in extras else grad_out)

    found = (jax.jit(gradients) if seed % 2 else gradients)(traced)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def by_formula(q, k, v, bias):
    q, k, v = (jax.numpy.swapaxes(x, 1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, bias[None, None]).swapaxes(1, 2)


def by_flash(q, k, v, bias):
    swapped = (jax.numpy.swapaxes(x, 1, 2) for x in (q, k, v))
    return adapters.flash_attn_func(*swapped, alibi_slopes=np.ones(2, "f")).swapaxes(1, 2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda q, k, v, bias: al.attention(q, k, v, bias=bias, rung="exact"), by_formula),
        (adapters.scaled_dot_product_attention, by_formula),
        (by_flash, lambda q, k, v, _: by_formula(q, k, v, -abs(np.c_[4.0:9] - np.r_[:9]))),
    ],
    ids=["attention", "sdpa", "flash"],
)
def test_jit_vmap_and_grad_together(ours, theirs):
    q, k, v = qkv()
    mapped = np.stack([q, 2 * q, -q]), np.random.default_rng(0).random((3, 5, 9), np.float32)

    def through(attend):
        loss = jax.value_and_grad(lambda q, k, bias: (attend(q, k, v, bias) ** 2).sum(), (0, 1, 2))
        return jax.jit(jax.vmap(loss, (0, None, 0)))(mapped[0], k, mapped[1])

    assert_close(through(ours), through(theirs))


def test_only_an_option_is_traced_and_only_lse_is_used():
    arrays = qkv()
    total = jax.grad(lambda bias: al.attention(*arrays, bias=bias, return_lse=True)[1].sum())
    assert_close(total(np.zeros((5, 1), np.float32)), np.full((5, 1), 2))  # 1 from each head


def test_the_backward_pass_itself_under_jit():
    q, k, v = qkv()
    found = jax.jit(partial(both_passes, "auto"))(q, q, k, v)
    assert all(map(np.array_equal, found, both_passes("auto", q, q, k, v)))


def test_what_can_be_checked_is_checked_while_tracing():
    q, k, v = qkv()
    with pytest.raises(al.ArgumentError, match="head size 8 but k has 4"):
        jax.eval_shape(al.attention, q, k[..., :4], v)
    with pytest.raises(al.RefusalError, match="a gradient of scale is needed"):
        jax.grad(lambda scale: al.attention(q, k, v, scale=scale).sum())(0.5)
    with pytest.raises(al.RefusalError, match="takes no k_descale"):
        jax.eval_shape(jax.grad(lambda q: al.attention(q, k, v, k_descale=2.0).sum()), q)
