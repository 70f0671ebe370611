import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import attnladder as al
from attnladder import foreign
from attnladder.optimized.gpu.runtime import device
from attnladder.reference.core.formats import BF16, F16, F32, FP8
from support import peer
from support.cases import qkv

every_dtype = pytest.mark.parametrize("dtype", [F32, F16, BF16, *FP8], ids=str)


def test_importing_the_package_loads_no_extra():
    extras = {"torch", "jax", "cupy", "onnx", "onnxruntime", "pytest", "matplotlib"}
    script = f"import sys, attnladder; print({extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def assert_same_kind_and_answer(wrap, dtype):
    arrays = qkv(batch=2, dtype=dtype)
    options = {"kv_len": np.array([9, 4], np.int32), "bias": np.linspace(0, 2, 9).astype(BF16)}
    options["k_descale"] = np.array([[0.5, 2]], F32)
    wrapped, given = [*map(wrap, arrays)], {name: wrap(x) for name, x in options.items()}
    out, lse = al.attention(*wrapped, return_lse=True, **given)
    assert type(out) is type(lse) is type(wrapped[0])
    np.testing.assert_array_equal(
        foreign.to_numpy(out), al.attention(*arrays, **options), strict=True
    )
    al.assert_attention_close(out, *wrapped, lse=lse, **given)
    with pytest.raises(AssertionError, match="out of bounds"):
        al.assert_attention_close(out, *wrapped)


@every_dtype
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_attention_returns_the_caller_s_kind(library, dtype):
    peer(library)
    assert_same_kind_and_answer(foreign.converter(library), dtype)


@every_dtype
def test_pytorch_s_memory_is_shared_and_its_bytes_mean_the_same(dtype):
    torch = peer("torch")
    tensor = torch.linspace(-3, 3, 24).to(getattr(torch, dtype.name)).reshape(4, 6).T[::2]
    array = foreign.to_numpy(tensor)
    assert array.dtype == dtype
    np.testing.assert_array_equal(array.astype(F32), tensor.float())
    back = foreign.like(tensor, array)
    assert (back.data_ptr(), back.stride()) == (tensor.data_ptr(), tensor.stride())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_tensor_with_no_dense_values_is_refused(dtype):
    torch = peer("torch")
    q, k, v = map(foreign.as_tensor, qkv(dtype=dtype))
    for unreadable in k.to("meta"), k.to_sparse(), torch.nested.nested_tensor(list(k)):
        with pytest.raises(al.ArgumentTypeError, match="must be dense and hold its values"):
            al.attention(q, unreadable, v)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_negation_that_pytorch_has_put_off_is_made(dtype):
    peer("torch")
    q, k, v = map(foreign.as_tensor, qkv(dtype=dtype))
    assert al.attention(q, k._neg_view(), v).equal(al.attention(q, -k, v))


@every_dtype
def test_jax_s_memory_is_shared(dtype):
    array = peer("jax.numpy").ones((4, 64), dtype)
    assert foreign.to_numpy(array).ctypes.data == array.unsafe_buffer_pointer()


def test_a_function_with_no_gradients_says_so_by_name():
    torch = peer("torch")
    q, k, v = map(torch.from_numpy, qkv())
    k = torch.nn.Parameter(k)
    with pytest.raises(ValueError, match="x requires grad"):
        al.quantize(k)
    with pytest.raises(ValueError, match="K requires grad"):
        al.adapters.onnx_attention(q, k, v)
    with torch.no_grad():
        out = al.attention(q, k, v)
    al.assert_attention_close(out.requires_grad_(), q, k, v)  # judging needs no gradient


def test_jax_s_tracers_and_narrowed_float64_are_refused():
    jax = peer("jax")
    with pytest.raises(TypeError, match="x is being traced"):
        jax.jit(al.quantize)(qkv()[0])
    with pytest.raises(ValueError, match="cannot hold f64"):
        al.check(al.attention, dtype="f64", arrays="jax")


class DeviceArray:
    """As much of `cupy.ndarray` as is used. Like it, it refuses to become NumPy's unasked."""

    current = None

    def __init__(self, array):
        self._array, self.made_on = np.array(array), DeviceArray.current

    def get(self):
        return self._array.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    @property
    @contextmanager
    def device(self):
        DeviceArray.current = self
        yield
        DeviceArray.current = None


def test_cupy_arrays_go_through_the_host_and_back_to_their_device(monkeypatch):
    cupy = SimpleNamespace(ndarray=DeviceArray, asarray=DeviceArray, __spec__=None)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(device, "why_none", lambda: "no GPU rung can run")
    assert_same_kind_and_answer(foreign.converter("cupy"), BF16)
    q, k, v = map(DeviceArray, qkv())
    assert al.attention(q, k, v).made_on is q
    assert al.probes(dtype="f16", arrays="cupy")[0](al.attention).ok
