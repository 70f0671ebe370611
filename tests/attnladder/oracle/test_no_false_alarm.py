"""`check` must pass every sound kernel: ours, other libraries', and many styles of writing one."""

import os
from functools import partial

import pytest

import attnladder as al
from attnladder.reference.core.formats import F32
from attnladder.reference.oracle.contract import USUAL_FEATURES
from support import SEEDS, peer
from support.cases import GENERAL_RUNGS, emulate_untraced
from support.kernels import SOUND

HALVES_AND_SINGLE = ["f32", "f16", "bf16"]
DTYPES = [(dtype, None) for dtype in (*HALVES_AND_SINGLE, "e4m3fn", "e4m3fnuz", "e5m2")]
DTYPES += [("f16", "e4m3fn"), ("bf16", "e5m2"), ("f32", "bf16")]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("rung", "dtypes", "seed"),
    [
        pytest.param(rung, dtypes, seed, marks=() if (rung, seed) == ("cpu", 6) else slow)
        for rung in GENERAL_RUNGS
        for seed, dtypes in enumerate(DTYPES)
        if rung != "exact" or seed == 0
    ],
    ids=str,
)
@pytest.mark.usefixtures("light_probes")
def test_every_rung_in_strict_mode(rung, dtypes, seed, monkeypatch, share_of_probes):
    share_of_probes(11 if rung == "gpu-simt" else 3)
    if dtypes != ("f16", "e4m3fn"):  # tracing is most of the emulator's time; one mixed pair has it
        emulate_untraced(monkeypatch)
    for more in SEEDS:
        al.check(
            partial(al.attention, rung=rung),
            dtype=dtypes[0],
            kv_dtype=dtypes[1],
            features=USUAL_FEATURES,
            precision=al.Precision(probs=F32),
            strict=True,
            seed=seed + more * len(DTYPES),
        ).raise_if_failed()


@slow
@pytest.mark.parametrize("dtype", [*HALVES_AND_SINGLE, "e4m3fn"])
@pytest.mark.parametrize("kernel", SOUND)
@pytest.mark.usefixtures("light_probes")
def test_sound_kernels_in_other_styles(kernel, dtype, share_of_probes):
    share_of_probes(3)
    features = USUAL_FEATURES if dtype == "f32" else ["causal", "sinks", "lse"]
    for more in SEEDS:
        seed = SOUND.index(kernel) + more * len(SOUND)
        al.check(kernel, dtype=dtype, features=features, seed=seed).raise_if_failed()


@slow
@pytest.mark.parametrize("dtype", HALVES_AND_SINGLE)
@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION"])
def test_pytorch(backend, dtype, share_of_probes):
    share_of_probes(3)
    torch = peer("torch")
    kernel = al.adapters.from_sdpa(torch.nn.functional.scaled_dot_product_attention)
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([getattr(backends, backend), backends.MATH]):
        for seed in SEEDS:
            report = al.check(
                kernel, dtype=dtype, features=kernel.features, arrays="torch", seed=seed
            )
            report.raise_if_failed()


JAX_FEATURES = ["causal", "window", "gqa", "kv_len", "mask", "bias", "scale"]


def jax_attention(q, k, v, causal=False, past_len=0, window=None, kv_len=None, **options):
    # Not under jit, where the CPU backend refuses f16.
    out = peer("jax").nn.dot_product_attention(
        *(array.swapaxes(1, 2) for array in (q, k, v)),
        is_causal=causal,
        key_value_seq_lengths=kv_len,
        local_window_size=window and tuple(1 << 20 if side is None else side for side in window),
        **options,
    )
    return out.swapaxes(1, 2)


@slow
@pytest.mark.parametrize("dtype", HALVES_AND_SINGLE)
def test_jax(dtype):
    """JAX compiles for each shape, so the default is a sample of the probes."""
    peer("jax")
    stride, limits = int(os.environ.get("JAX_PROBE_STRIDE", 48)), al.Limits(alignment="start")
    for seed in SEEDS:
        probes = al.probes(
            dtype=dtype, features=JAX_FEATURES, limits=limits, arrays="jax", seed=seed
        )
        for probe in probes[HALVES_AND_SINGLE.index(dtype) % stride :: stride]:
            probe(jax_attention)


def test_jax_s_empty_rows_are_a_note():
    peer("jax")
    probes = al.probes(dtype="f32", features=["mask"], arrays="jax")
    (probe,) = (each for each in probes if str(each) == "mask-hides-some-rows")
    assert [note.mistake for note in probe(jax_attention).notes] == ["empty_row_averages_v"]


# Gradients. The forward pass is covered above, so these run the backward's probes only.


def backward_probes(**arguments):
    return [probe for probe in al.probes(**arguments) if str(probe).startswith("backward-")]


def a_share(probes, dtype, seed):
    """Each dtype and seed takes other probes. `BACKWARD_PROBE_STRIDE=1` runs all of them."""
    stride = int(os.environ.get("BACKWARD_PROBE_STRIDE", 12))
    return probes[(HALVES_AND_SINGLE.index(dtype) + 3 * seed) % stride :: stride]


@slow
@pytest.mark.parametrize("dtype", HALVES_AND_SINGLE)
def test_our_gradients(dtype):
    ours = {"backward": al.attention_backward, "precision": al.Precision(probs=F32), "strict": True}
    for seed in SEEDS:
        probes = backward_probes(dtype=dtype, features=USUAL_FEATURES, seed=seed, **ours)
        for probe in a_share(probes, dtype, seed):
            probe(al.attention)


@slow
@pytest.mark.parametrize("dtype", HALVES_AND_SINGLE)
def test_pytorch_s_gradients(dtype):
    torch = peer("torch")
    kernel = al.adapters.from_sdpa(torch.nn.functional.scaled_dot_product_attention)
    backends, autograd = torch.nn.attention.SDPBackend, {"arrays": "torch", "backward": "autograd"}
    for seed in SEEDS:
        probes = backward_probes(dtype=dtype, features=kernel.features, seed=seed, **autograd)
        stored_often = [x for x in probes if str(x).endswith(("513x64", "heads-40-1-1"))]
        for probe in *a_share(probes, dtype, seed), *stored_often:
            for backend in backends.MATH, backends.FLASH_ATTENTION:
                with torch.nn.attention.sdpa_kernel([backend, backends.MATH]):
                    probe(kernel)


@slow
def test_pytorch_s_gradients_where_each_store_rounds_up():
    """Each tile of 256 queries adds about 5 to dv, which from 1,024 on moves in steps of 8."""
    torch = peer("torch")
    generator = torch.Generator().manual_seed(0)
    q, k, v, noise = (torch.randn(1, 1, n, 8, generator=generator) for n in (80_000, 9, 9, 80_000))
    operands = [x.bfloat16().requires_grad_() for x in (q / 8, k, v)]
    grad_out = (0.18 + noise / 2).bfloat16()
    out = torch.nn.functional.scaled_dot_product_attention(*operands)
    grads = torch.autograd.grad(out, operands, grad_out)
    given = [x.detach() for x in operands]
    al.assert_gradients_close(grads, grad_out, *given)
    with pytest.raises(AssertionError, match="dv"):
        al.assert_gradients_close((*grads[:2], grads[2] / 2), grad_out, *given)


@slow
def test_pytorch_s_gradients_where_each_store_is_swallowed():
    """The first two keys make most of dq. Each later tile adds too little to move it in bf16."""
    torch = peer("torch")
    q, k, v = (torch.zeros(1, 1, n, 8) for n in (1, 64_000, 64_000))
    q[..., 0], k[..., :2, 0] = 8**0.5, 12.5
    k[..., 0, 1], k[..., 2:, 1] = 1, 1
    v[..., 0, 0], v[..., 1, 0], v[..., 2:, 0] = 1, -1, 1
    operands = [x.bfloat16().requires_grad_() for x in (q, k, v)]
    grad_out = torch.ones(1, 1, 1, 8).bfloat16()
    out = torch.nn.functional.scaled_dot_product_attention(*operands)
    grads = torch.autograd.grad(out, operands, grad_out)
    given = [x.detach() for x in operands]
    al.assert_gradients_close(grads, grad_out, *given)
    with pytest.raises(AssertionError, match="dq"):
        al.assert_gradients_close((grads[0] / 2, *grads[1:]), grad_out, *given)


@slow
@pytest.mark.parametrize("dtype", HALVES_AND_SINGLE)
def test_jax_s_gradients(dtype):
    """These limits leave few shapes, each of which JAX takes seconds to compile."""
    peer("jax")
    sizes = {"max_queries": 24, "query_multiple": 24, "max_keys": 72, "key_multiple": 72}
    limits = al.Limits(alignment="start", head_sizes=32, max_batch=1, max_heads=2, **sizes)
    autograd = {"arrays": "jax", "backward": "autograd", "limits": limits}
    for seed in SEEDS:
        probes = backward_probes(dtype=dtype, features=JAX_FEATURES, seed=seed, **autograd)
        for probe in a_share(probes, dtype, seed):
            probe(jax_attention)
