"""The CUDA rungs on a real GPU. `make gpu-check` runs each of these in a process of its own."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import attnladder as al
from attnladder import foreign
from attnladder.optimized.gpu.plans import GPU_RUNGS
from attnladder.optimized.gpu.runtime import device
from attnladder.reference.core.formats import BF16, F16, float_dtype
from attnladder.reference.oracle.contract import USUAL_FEATURES
from support.cases import assert_rung_is_right, qkv, random_case
from support.gpu import nvidia
from support.gpu.gradients import assert_gradients_are_right, fitted_training_case

if reason := device.why_none():
    pytest.skip(reason, allow_module_level=True)

SIMT = "gpu-simt"
ONE_DTYPE = {SIMT: "f32"} | {rung: dtype for rung, dtype, _ in nvidia.DTYPES[::-1]}
TORCH_DTYPES = {"f32": "float32", "f16": "float16", "e4m3fn": "float8_e4m3fn"}
every_rung = pytest.mark.parametrize("rung", ONE_DTYPE)


@pytest.fixture(autouse=True)
def _needs_its_gpu(request):
    rung = getattr(request.node, "callspec", None) and request.node.callspec.params.get("rung")
    if rung and (reason := GPU_RUNGS[rung].why_not_on_device()):
        pytest.skip(reason)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return device.cupy()


def cupy_arrays(*arrays):
    template = device.cupy().empty(0)
    return [foreign.like(template, array) for array in arrays]


def tensors(torch, rung, *shapes):
    torch.manual_seed(0)
    dtype = getattr(torch, TORCH_DTYPES[ONE_DTYPE[rung]])
    return [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]


def assert_close(out, q, k, v, **options):
    precision = "nvidia-fp8" if q.itemsize == 1 else None
    al.assert_attention_close(out, q, k, v, precision=precision, **options)


@pytest.mark.parametrize(("rung", "dtype", "kv_dtype"), nvidia.DTYPES)
def test_strict_check(rung, dtype, kv_dtype):
    nvidia.check_strictly(rung, dtype, kv_dtype)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"), [("f32", "f32"), ("bf16", "e5m2"), ("e4m3fn", "e4m3fnuz")]
)
def test_strict_check_of_simt(dtype, kv_dtype):
    kernel = partial(al.attention, rung=SIMT)
    report = al.check(kernel, dtype=dtype, kv_dtype=kv_dtype, features=USUAL_FEATURES, strict=True)
    report.raise_if_failed()


@pytest.mark.parametrize(("arrays", "dtype"), [("torch:cuda", "bf16"), ("cupy", "f16")])
def test_strict_check_of_auto_on_device_arrays(arrays, dtype):
    nvidia.check_strictly("auto", dtype, dtype, arrays=arrays)


@every_rung
def test_random_cases(rung):
    for seed in range(200 if rung == SIMT else 30):
        arrays, options = (
            random_case(seed) if rung == SIMT else nvidia.fitted_random_case(rung, seed)
        )
        assert_rung_is_right(rung, arrays, **options)


@every_rung
def test_small_cases(rung, cupy):
    """These are the ones for compute-sanitizer, which cannot see overruns inside CuPy's pool."""
    with cupy.cuda.using_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)):
        nvidia.assert_small_cases_are_right(rung, ONE_DTYPE[rung])


@every_rung
def test_a_full_gpu_is_right_and_repeats_itself(rung, torch):
    """A race shows as an answer that moves."""
    q, k, v = tensors(torch, rung, (3, 24, 1500, 128), *[(3, 6, 2100, 128)] * 2)
    for options in {"causal": True, "past_len": [600, 77, -200]}, {"kv_len": [2100, 1000, 0]}:
        first, *others = (al.attention(q, k, v, **options, rung=rung) for _ in range(20))
        assert all(torch.equal(first, other) for other in others)
        assert_close(first[:, ::4], q[:, ::4], k, v, **options)


@every_rung
def test_offsets_beyond_32_bits(rung, torch):
    q, k, v = tensors(torch, rung, *[(2, 1, 300, 64)] * 3)
    strides = 2**32 // k.itemsize, 0, 64, 1
    far = torch.empty_strided(k.shape, strides, dtype=k.dtype, device="cuda").copy_(k)
    assert_close(al.attention(q, far, v, rung=rung), q, k, v)


@pytest.mark.parametrize("rung", [SIMT, "cuda-mma"])
def test_small_cases_of_the_backward_pass(rung):
    for seed in range(6):
        assert_gradients_are_right(rung, *fitted_training_case(rung, seed))


@pytest.mark.parametrize("rung", [SIMT, "cuda-mma"])
def test_gradients_on_a_full_gpu_are_right_and_repeat_themselves(rung, torch):
    grad_out, q, k, v = tensors(torch, rung, *[(4, 32, 700, 128)] * 2, *[(4, 16, 900, 128)] * 2)
    options = {"causal": True, "past_len": "end"}
    out, lse = al.attention(q, k, v, return_lse=True, rung=rung, **options)
    first, *others = (
        al.attention_backward(grad_out, q, k, v, out, lse, rung=rung, **options) for _ in range(10)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)
    last_group = [x[-1:, -x.shape[1] // 16 :] for x in (*first, grad_out, q, k, v)]
    al.assert_gradients_close(last_group[:3], *last_group[3:], **options)


def test_a_side_stream_of_pytorch_is_waited_for(torch):
    q, k, v = tensors(torch, "cuda-mma", *[(1, 2, 300, 64)] * 3)
    al.attention(q, k, v)
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(q)
        for _ in range(50):
            torch.zeros(1 << 28, device="cuda")
        out = al.attention(late.copy_(q), k, v).cpu()
    assert_close(out, q, k, v)


@every_rung
def test_long_rows_of_one_sign_do_not_drift(rung, torch):
    """Tensor cores cut their sums towards zero, so such errors add up instead of cancelling."""
    for keys in 1 << 15, 1 << 18, 1 << 20:
        q, k, v = tensors(torch, rung, (1, 1, 32, 128), *[(1, 1, keys, 128)] * 2)
        q, v = (0.1 * q.float()).to(q.dtype), (1 + v.float().abs()).to(v.dtype)
        assert_close(al.attention(q, k, v, rung=rung), q, k, v)


@pytest.mark.parametrize("queries", [1, 200])
def test_a_graph_follows_its_lengths_and_pages(torch, queries):
    q, k, v = tensors(torch, "cuda-mma", (2, 8, queries, 128), *[(128, 2, 16, 128)] * 2)
    options = {"causal": True, "past_len": "end", "sinks": list(range(8))}
    options["kv_len"] = torch.tensor([1000, 300], dtype=torch.int32, device="cuda")
    options["page_table"] = torch.randperm(128, device="cuda").view(2, 64)
    options["k_descale"] = torch.rand(2, 2, device="cuda")
    al.attention(q, k, v, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = al.attention(q, k, v, **options)
    for _ in range(3):
        q.normal_()
        options["kv_len"] += 7
        options["page_table"].copy_(options["page_table"].flip(0))
        graph.replay()
        assert_close(out, q, k, v, **options)


@every_rung
def test_a_call_does_not_wait_and_can_be_captured(rung, torch):
    q, k, v = tensors(torch, rung, *[(2, 2, 300, 128)] * 3)
    call = partial(al.attention, q, k, v, rung=rung, return_lse=True)
    call(kv_len=[300, 299])
    torch.cuda._sleep(1 << 30)  # cycles
    outs = [call(kv_len=[300, 100])[0] for _ in range(2)]  # planned, and then remembered
    assert not torch.cuda.current_stream().query()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs.append(call(kv_len=[300, 100])[0])
    graph.replay()
    for out in outs:
        assert_close(out, q, k, v, kv_len=[300, 100])


def test_a_bad_length_on_the_device_gives_nan(torch):
    q, k, v = tensors(torch, "cuda-mma", *[(2, 2, 300, 128)] * 3)
    out = al.attention(q, k, v, kv_len=torch.tensor([300, 301], device="cuda"))
    assert out[1].isnan().all()
    assert_close(out[:1], q[:1], k[:1], v[:1])


def test_a_new_thread_and_odd_strides_on_axes_of_one(torch):
    q, k, v = tensors(torch, "cuda-mma", *[(1, 1, 300, 128)] * 3)
    odd = [x.as_strided(x.shape, (3, 7, 128, 1)) for x in (q, k, v)]
    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            out = pool.submit(al.attention, *odd).result()
        assert torch.equal(out, al.attention(q, k, v))
    assert_close(out, q, k, v)


@every_rung
def test_a_graph_of_cupy_follows_its_lengths_and_pages(rung, cupy):
    q, k, v = qkv(4, 1, 16, 128, batch=48, kv_heads=2, dtype=float_dtype(ONE_DTYPE[rung]))
    arrays, table = (q[:2], k, v), np.random.default_rng(0).permutation(48).reshape(2, 24)
    options = {"page_table": table, "kv_len": np.array([380, 30], np.int32)}
    with cupy.cuda.Stream(non_blocking=True) as stream:
        resident = dict(zip(options, cupy_arrays(*options.values()), strict=True))
        call = partial(al.attention, *cupy_arrays(*arrays), **resident, rung=rung)
        call()
        stream.begin_capture()
        out, graph = call(), stream.end_capture()
        for _ in range(2):
            options = {"page_table": options["page_table"][::-1], "kv_len": options["kv_len"] + 2}
            for name, array in options.items():
                resident[name].set(array.copy())
            graph.launch(stream)
            assert_close(out, *arrays, **options)


@pytest.mark.parametrize("rung", ["cuda-mma", "cuda-wgmma"])
def test_views_of_cupy_in_bf16_and_in_new_threads(rung):
    arrays = qkv(2, 131, 131, 136, dtype=BF16)
    for part in np.s_[..., 1:, 8:], np.s_[..., ::-1, 3:131]:  # for TMA, and not for it
        views = [array[part] for array in cupy_arrays(*arrays)]
        for _ in range(2):  # planned, and then remembered
            with ThreadPoolExecutor(1) as pool:
                out = pool.submit(al.attention, *views, rung=rung).result()
            assert out.dtype == BF16
            assert_close(out, *(array[part] for array in arrays))


def test_gradients_of_cupy():
    q, k, v = arrays = qkv(2, 70, 70, 64, dtype=F16)
    grad_out, *resident = cupy_arrays(q[:, ::-1].copy(), q, k, v)
    out, lse = al.attention(*resident, causal=True, return_lse=True)
    gradients = al.attention_backward(grad_out, *resident, out, lse, causal=True)
    al.assert_gradients_close(gradients, grad_out, *arrays, causal=True)
