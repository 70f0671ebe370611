"""Seeded random attention calls: awkward shapes, strides, dtypes and every option."""

import dataclasses
from functools import cache

import numpy as np

import attnladder as al
from attnladder.emulator import RawKernel
from attnladder.optimized.cpu.simd import cpu
from attnladder.optimized.gpu import emulated
from attnladder.optimized.gpu.launch import EMULATED_GPU
from attnladder.reference.core.formats import BF16, F16, F32, FP8
from attnladder.reference.core.precision import working_precision
from attnladder.reference.oracle.bound import expect
from attnladder.reference.oracle.compare import compare
from attnladder.reference.problem import Problem
from attnladder.rungs import RUNGS, choose

# The rungs that take every shape, dtype and option. The others have tests of their own.
GENERAL_RUNGS = [name for name in RUNGS if "mma" not in name and "mfma" not in name]
MFMA_RUNGS = [name for name in RUNGS if "mfma" in name]

# 1, primes, and one either side of the vector widths and tile sizes.
QUERIES = [
    1,
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    23,
    25,
    31,
    33,
    47,
    49,
    63,
    64,
    65,
    95,
    97,
    129,
    257,
]
KEYS = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 255, 257, 521]
DIMS = [1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 64, 65, 80, 128]
HEADS = [(1, 1, 1), (2, 2, 2), (3, 1, 1), (4, 2, 2), (6, 2, 2), (6, 2, 3), (6, 3, 6), (7, 1, 7)]


def normal(rng, shape, dtype=F32):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def qkv(heads=2, queries=5, keys=9, dim=8, *, batch=1, kv_heads=None, dtype=F32, seed=0):
    rng = np.random.default_rng(seed)
    kv_shape = (batch, kv_heads or heads, keys, dim)
    shapes = (batch, heads, queries, dim), kv_shape, kv_shape
    return tuple(normal(rng, shape, dtype) for shape in shapes)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def restrided(rng, array):
    """An array of the same shape, laid out in memory in some other way."""
    axis = int(rng.integers(array.ndim))
    match int(rng.integers(8)):
        case 0:
            return np.flip(np.flip(array, axis).copy(), axis)
        case 1:
            order = rng.permutation(array.ndim)
            return array.transpose(order).copy().transpose(np.argsort(order))
        case 2:
            return array.repeat(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]
        case 3:
            return np.broadcast_to(array[(slice(None),) * axis + (slice(1),)], array.shape)
    return array


def random_case(seed):
    """`(q, k, v), options` for `al.attention`."""
    rng = np.random.default_rng(seed)

    def sometimes(chance=0.25):
        return rng.random() < chance

    def size(choices):
        return 0 if sometimes(0.015) else pick(rng, choices)

    batch, queries, keys, dim = size([1, 1, 2, 3]), size(QUERIES), size(KEYS), size(DIMS)
    heads, k_heads, v_heads = (0, 0, 0) if sometimes(0.01) else pick(rng, HEADS)
    q_dtype = pick(rng, [F32, F32, F32, F16, F16, BF16, BF16, *FP8])
    k_dtype, v_dtype = (pick(rng, [F16, BF16, *FP8]) if sometimes() else q_dtype for _ in "kv")
    arrays = [
        normal(rng, (batch, heads, queries, dim), q_dtype),
        normal(rng, (batch, k_heads, keys, dim), k_dtype),
        normal(rng, (batch, v_heads, keys, size(DIMS) if sometimes() else dim), v_dtype),
    ]

    def integers(low, high):
        return (
            rng.integers(low, high + 1, batch)
            if sometimes(0.5)
            else int(rng.integers(low, high + 1))
        )

    def over_scores():
        return tuple(1 if sometimes(0.4) else n for n in (batch, heads, queries, keys))

    options = {}
    if sometimes(0.45):
        options["causal"] = True
    if sometimes():
        options["window"] = tuple(None if sometimes() else int(rng.integers(70)) for _ in "lr")
    if options:
        options["past_len"] = "end" if sometimes(0.4) else integers(-queries - 1, keys + 1)
    if sometimes():
        options["kv_len"] = integers(0, keys)
    if sometimes():
        options["mask"] = restrided(rng, rng.random(over_scores()) < pick(rng, [0.05, 0.5, 0.95]))
    if sometimes():
        bias = 3 * rng.standard_normal(over_scores())
        bias[rng.random(bias.shape) < pick(rng, [0, 0.3])] = -np.inf
        options["bias"] = restrided(rng, bias.astype(pick(rng, [np.float64, F32, F16, BF16])))
    if sometimes():
        options["scale"] = pick(rng, [0.0, -0.3, 0.05, 1.0, 4.0])
    if sometimes():
        options["softcap"] = pick(rng, [0.5, 5.0, 50.0])
    if sometimes():
        options["sinks"] = 3 * rng.standard_normal(heads)
    for name, own_heads in ("q", heads), ("k", k_heads), ("v", v_heads):
        if sometimes(0.15):
            shape = pick(rng, [(), (batch, own_heads), (1, own_heads), (batch, 1)])
            options[f"{name}_descale"] = rng.uniform(0.2, 2, shape)
    if sometimes():
        options["out_dtype"] = pick(rng, [F32, F32, F16, BF16, FP8[0]])
    if sometimes():
        options["threads"] = pick(rng, [1, 2, 3])
    if sometimes():
        options["layout"] = "bshd"
        arrays = [array.swapaxes(1, 2).copy() for array in arrays]
    return tuple(restrided(rng, array) for array in arrays), options


def emulate_untraced(monkeypatch):
    def built(kernel):
        return RawKernel(kernel.source, kernel.name, wave_size=kernel.wave_size, trace=False)

    monkeypatch.setattr(emulated, "_built", cache(built))


def operand_dtype(rung):
    """A dtype that a GPU rung takes for Q, K and V alike."""
    return RUNGS[rung].fp8 or (F32 if rung == "gpu-simt" else F16)


def mfma_plan(rung, problem, size):
    """With the instruction whose M and N are `size`."""
    plans = RUNGS[rung].plans(problem, EMULATED_GPU)
    return next(plan for plan in plans if plan.tiling.block_q == 4 * size)


def emulate_and_check(rung, plan, edit, arrays, options):
    """The checked result and its counts. `edit` is a change to the source, (old, new), or None."""
    problem = Problem(*arrays, **options)
    if edit:
        assert edit[0] in plan.kernel.source
        kernel = dataclasses.replace(plan.kernel, source=plan.kernel.source.replace(*edit))
        plan = dataclasses.replace(plan, kernel=kernel)
    result, counts = emulated.emulate(problem, plan)
    precision = RUNGS[rung].precision(problem)
    al.assert_attention_close(result.out, *arrays, lse=result.lse, precision=precision, **options)
    return result, counts


def assert_cpu_is_right(problem, isa, block_kv=None, note=""):
    """Hold one instruction set and tile size of the rung `cpu` to the bound of f32."""
    result = cpu(problem, isa=isa, block_kv=block_kv)
    expected = expect(problem, working_precision(problem))
    out = compare(result.out, expected.out, expected.out_bound)
    lse = compare(result.lse, expected.lse, expected.lse_bound)
    assert out.ok, note + out.explain("out")
    assert lse.ok, note + lse.explain("lse")


def assert_rung_is_right(rung, arrays, **options):
    """Run a rung, and hold its out and lse to the precision that it declares."""
    out, lse = al.attention(*arrays, rung=rung, return_lse=True, **options)
    problem = Problem(*arrays, **options)
    precision = choose(rung, problem).precision(problem)
    assert out.dtype == precision.output
    al.assert_attention_close(out, *arrays, lse=lse, precision=precision, **options)
    return out, lse
