"""The compiled rungs at the edges: huge strides and sizes, no memory, and Ctrl-C."""

import os
import signal
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import attnladder as al
from attnladder.optimized.cpu.simd import cpu
from attnladder.reference.core.formats import F32
from attnladder.reference.problem import Problem
from support.cases import assert_rung_is_right, qkv
from support.processes import needs_linux, run_python

compiled = pytest.mark.parametrize("rung", ["cython-scalar", "cython-tiled", "cpu"])


def repeated(*shape):
    return np.broadcast_to(np.float32(0.5), shape)


@compiled
def test_float64_is_refused_and_auto_goes_round(rung):
    arrays = qkv(dtype=np.float64)
    with pytest.raises(ValueError, match=r"holds f64.*exact, online"):
        al.attention(*arrays, rung=rung)
    assert al.attention(*arrays).dtype == np.float64


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="isa is 'mmx'"):
        cpu(Problem(*qkv()), isa="mmx")
    for block_kv in 0, 257:
        with pytest.raises(ValueError, match=f"block_kv is {block_kv}"):
            cpu(Problem(*qkv()), block_kv=block_kv)


@compiled
@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("axis", range(4))
def test_a_stride_past_32_bits(rung, queries, axis, tmp_path):
    q, k, v = qkv(2, queries, 2, 2 if axis == 3 else 16, batch=2)
    strides = list(k.strides)
    strides[axis] = 4 * (2**31 + 1024)  # past 2**31 in elements, and past 2**32 in bytes
    sparse = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=strides[axis] + 2 * k.nbytes)
    far_k, far_v = (np.ndarray(k.shape, F32, sparse, at, strides) for at in (0, k.nbytes))
    far_k[...], far_v[...] = k, v
    assert_rung_is_right(rung, (q, far_k, far_v))
    assert_rung_is_right(rung, (q, np.flip(far_k, axis), np.flip(far_v, axis)))


@compiled
def test_key_positions_past_32_bits(rung):
    keys = 2**33
    k = repeated(1, 1, keys, 4)
    options = {"window": (9, 0), "past_len": "end", "return_lse": True, "rung": rung}
    _, lse = al.attention(np.zeros((1, 1, 20, 4), F32), k, k, **options)
    np.testing.assert_allclose(lse, np.log(10), rtol=1e-6)


@compiled
@pytest.mark.parametrize("queries", [1, 20])
def test_a_large_head_size(rung, queries):
    assert_rung_is_right(rung, qkv(1, queries, 3, 10007))


@compiled
@pytest.mark.parametrize("dim", [2**40, 2**60])
def test_a_head_too_large_for_memory_is_refused(rung, dim):
    q = repeated(1, 1, 1, dim)
    with pytest.raises(ValueError, match="too large for memory"):
        al.attention(q, q, repeated(1, 1, 1, 4), rung=rung)


@compiled
@pytest.mark.parametrize("softcap", [1e-300, 1e300])
def test_a_cap_beyond_f32(rung, softcap):
    arrays = qkv()
    expected = al.attention(*arrays, softcap=softcap, rung="exact")
    np.testing.assert_allclose(
        al.attention(*arrays, softcap=softcap, rung=rung), expected, atol=1e-5
    )


def test_the_scalar_rung_does_not_drift_when_every_key_raises_the_max():
    bias = np.arange(-8192, 0, dtype=F32) * 1e-4
    q, k, v = qkv(1, 1, 8192, 4)
    assert_rung_is_right("cython-scalar", (0 * q, k, v), bias=bias)


@pytest.mark.parametrize("queries", [1, 200])
def test_scratch_does_not_grow_with_the_keys(queries):
    def peak_bytes(keys):
        k = np.broadcast_to(np.float16(0.5), (1, 1, keys, 64))
        tracemalloc.start()
        al.attention(repeated(1, 1, queries, 64), k, k, rung="cpu", threads=2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert 64 * 64 * 4 < peak_bytes(65536) < 2 << 20  # the lower limit shows that scratch is seen
    assert peak_bytes(655360 // queries * 2) < 2 << 20


@needs_linux
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer needs the address space")
def test_a_failed_allocation_is_a_memory_error():
    run_python("""
        import resource, numpy as np, pytest, attnladder as al
        q = np.broadcast_to(np.float32(1), (1, 1, 1, 2**22))
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (8 << 20),) * 2)
        for rung in "cython-scalar", "cython-tiled", "cpu":
            with pytest.raises(MemoryError):
                al.attention(q, q, q[..., :4], rung=rung)
    """)


@contextmanager
def interrupted():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@compiled
@pytest.mark.parametrize("queries", [1, 100])
def test_ctrl_c_ends_an_endless_call(rung, queries):
    k = repeated(1, 1, 2**40, 16)
    with interrupted():
        al.attention(repeated(1, 1, queries, 16), k, k, rung=rung)
    assert_rung_is_right(rung, qkv(2, 100, 300, 32))


with_backward = pytest.mark.parametrize("rung", ["cython-tiled", "cpu"])


@with_backward
@pytest.mark.parametrize("lse", [1.0, 1e9])
def test_ctrl_c_ends_an_endless_backward_pass(rung, lse):
    q, k = repeated(1, 1, 400, 16), repeated(1, 1, 2**40, 16)
    with interrupted():
        al.attention_backward(q, q, k, k, q, np.full((1, 1, 400), lse), wrt=["q"], rung=rung)


@with_backward
def test_a_backward_pass_with_a_head_too_large_for_memory_is_refused(rung):
    q, v = repeated(1, 1, 1, 2**40), repeated(1, 1, 1, 4)
    with pytest.raises(ValueError, match="too large for memory"):
        al.attention_backward(v, q, q, v, v, repeated(1, 1, 1), wrt=["v"], rung=rung)


@pytest.mark.parametrize("rung", ["online", "cython-tiled", "cpu"])
def test_a_backward_pass_holds_little_besides_its_gradients(rung):
    def extra_bytes(length):
        q = repeated(1, 1, length, 8)
        tracemalloc.start()
        gradients = al.attention_backward(q, q, q, q, q, q[..., 0], rung=rung, threads=2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - sum(gradient.nbytes for gradient in gradients)

    extra_bytes(1)  # imports
    assert 4096 < extra_bytes(3000) < 2 << 20  # all the probabilities would be 36 MB


def test_the_caller_keeps_its_subnormals():
    al.attention(*qkv(2, 100, 300, 32), rung="cpu")
    assert (np.float32([1e-38]) / 4).view(np.uint32) != 0
