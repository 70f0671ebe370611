"""The NVIDIA rungs beside PyTorch's FlashAttention-2 and cuDNN back ends, on one GPU.

`python -m attnladder.bench.gpu [--sweep] [--save FILE] RUNG...` prints the results as JSON. A sweep
times each of a rung's plans, and not only the one that it prefers. FILE is rewritten after each
case, so a run that hangs or is ended keeps the figures that it had.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnladder as al
from attnladder import foreign, on_device
from attnladder.bench.timing import back_and_forth, paired_ratio
from attnladder.optimized.gpu.plans import GPU_RUNGS
from attnladder.optimized.gpu.runtime import device
from attnladder.optimized.gpu.runtime.memory import TorchMemory
from attnladder.optimized.gpu.runtime.prepared import PreparedCall
from attnladder.reference.core.files import replacing
from attnladder.reference.problem import Problem

ROUNDS, CALLS_A_TURN = 7, 8
CHECKED_ROWS = 8  # the last of the last head
COPY_BYTES = 1 << 30
PEERS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
FP8 = torch.float8_e4m3fn

Call = Callable[[], Any]
Contenders = dict[str, tuple[Call, list[Any]]]  # each with the Q, K and V that it is checked on


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False
    dtype: Any = torch.float16

    @property
    def flops(self) -> float:
        whole = 4 * self.batch * self.heads * self.queries * self.keys * self.dim
        return whole / 2 if self.causal else whole

    def arrays(self) -> list[Any]:
        """Q, K and V."""
        cache = self.batch, self.kv_heads, self.keys, self.dim
        shapes = (self.batch, self.heads, self.queries, self.dim), cache, cache
        return [torch.randn(shape, device="cuda", dtype=self.dtype) for shape in shapes]


PREFILL = {
    **{
        f"{keys}{' causal' * causal}": Case(16384 // keys, 16, 16, keys, keys, 128, causal)
        for keys in (1024, 4096, 8192, 16384)
        for causal in (False, True)
    },
    "4096, bf16": Case(4, 16, 16, 4096, 4096, 128, dtype=torch.bfloat16),
    "4096, d=64": Case(4, 32, 32, 4096, 4096, 64),
    "4096, d=64, one head": Case(1, 1, 1, 4096, 4096, 64),
}
# These are short because a whole head's gradients are checked in float64.
BACKWARD = {
    f"backward, d={dim}{', causal' * causal}": Case(
        8, 2048 // dim, 2048 // dim, 2048, 2048, dim, causal
    )
    for dim in (64, 128)
    for causal in (False, True)
}
DECODE = {"decode": Case(8, 32, 8, 1, 32768, 128), "short decode": Case(1, 32, 8, 1, 2048, 128)}


def prefill(case: Case, rungs: Sequence[str], rounds: int, *, sweep: bool) -> dict[str, Any]:
    wide = case.arrays()
    narrow = [array.to(FP8) for array in wide]
    contenders = _peers(wide, case.causal)
    for rung in rungs:
        arrays = wide if GPU_RUNGS[rung].fp8 is None else narrow
        if sweep:
            contenders |= _every_plan(rung, arrays, case.causal)
        elif rung != "gpu-simt" or case is PREFILL["4096"]:  # it is too slow for more
            contenders[rung] = partial(al.attention, *arrays, causal=case.causal, rung=rung), arrays
    calls, wrong = _validated(contenders, case)
    seconds = alternate(calls, rounds)
    results = {}
    for name, own in seconds.items():
        results[name] = {"TFLOP/s": case.flops / statistics.median(own) / 1e12}
        results[name] |= _ratios(name, (*PEERS, name.removesuffix("-fp8")), seconds)
        results[name] |= {} if sweep else _times(calls[name], own)
    return results | wrong


def decode(case: Case, rounds: int) -> dict[str, Any]:
    q, k, v = wide = case.arrays()
    narrow = [q, k.to(FP8), v.to(FP8)]
    contenders = _peers(wide, False)
    contenders["cuda-mma"] = partial(al.attention, *wide), wide
    contenders["cuda-mma, e4m3fn cache"] = partial(al.attention, *narrow), narrow
    contenders["cuda-mma, pages of 16"] = _paged(case, wide, 16), wide
    calls, wrong = _validated(contenders, case)
    source, target = torch.randn(2, COPY_BYTES // 4, device="cuda")
    seconds = alternate(calls | {"copy": partial(target.copy_, source)}, rounds)

    results = {"copy": {"GB/s": 2 * COPY_BYTES / statistics.median(seconds["copy"]) / 1e9}}
    for name, call in calls.items():
        cache_bytes = 2 * contenders[name][1][1].nbytes
        results[name] = {
            "GB/s": cache_bytes / statistics.median(seconds[name]) / 1e9,
            "x copy": paired_ratio(seconds["copy"], seconds[name]) * cache_bytes / (2 * COPY_BYTES),
            **_ratios(name, PEERS, seconds),
            **_times(call, seconds[name]),
        }
    return results | wrong


def backward(case: Case, rounds: int) -> dict[str, Any]:
    """The backward pass alone. By custom, its operations count as those of 2.5 forward passes."""
    arrays, grad_out = case.arrays(), case.arrays()[0]
    out, lse = al.attention(*arrays, causal=case.causal, return_lse=True)
    q, k, v = arrays
    ours = partial(al.attention_backward, grad_out, q, k, v, out, lse, causal=case.causal)
    leaves = [array.detach().requires_grad_() for array in arrays]
    calls: dict[str, Call] = {"cuda-mma": ours}
    wrong = {}
    for name, (forward, _) in _peers(leaves, case.causal).items():
        try:
            arguments = forward(), leaves, grad_out
            calls[name] = partial(torch.autograd.grad, *arguments, retain_graph=True)
        except RuntimeError as error:  # this GPU or this build of PyTorch lacks the back end
            wrong[name] = {"wrong": str(error)}

    given = [array[-1:, -1:] for array in (grad_out, *arrays)]
    for name, call in list(calls.items()):
        try:
            gradients = [gradient[-1:, -1:] for gradient in call()]
            al.assert_gradients_close(gradients, *given, causal=case.causal)
        except (AssertionError, RuntimeError) as error:
            wrong[name] = {"wrong": str(error)}
            del calls[name]
    seconds = alternate(calls, rounds)
    results = {
        name: {"TFLOP/s": 2.5 * case.flops / statistics.median(own) / 1e12}
        | _ratios(name, PEERS, seconds)
        | _times(calls[name], own)
        for name, own in seconds.items()
    }
    return results | wrong


def _paged(case: Case, arrays: list[Any], page_size: int) -> Call:
    """The same cache with its pages shuffled, and its table and lengths on the device."""
    q, *caches = arrays
    table = torch.randperm(case.batch * case.keys // page_size, device="cuda")
    pages = (cache.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1) for cache in caches)
    pools = [each[table.argsort()].contiguous() for each in pages]
    kv_len = torch.full((case.batch,), case.keys, device="cuda")
    return partial(al.attention, q, *pools, page_table=table.view(case.batch, -1), kv_len=kv_len)


def _peers(arrays: list[Any], causal: bool) -> Contenders:
    def call(backend: Any) -> Any:
        with sdpa_kernel(backend):
            grouped = arrays[0].shape[1] != arrays[1].shape[1]
            return scaled_dot_product_attention(*arrays, is_causal=causal, enable_gqa=grouped)

    return {name: (partial(call, backend), arrays) for name, backend in PEERS.items()}


def _every_plan(rung: str, arrays: list[Any], causal: bool) -> Contenders:
    found = dict(zip("qkv", map(on_device.located, arrays), strict=True))
    addresses = {name: address for name, (address, _) in found.items()}
    layouts = {name: layout for name, (_, layout) in found.items()}
    stand_ins = (foreign.stand_in(name, x.shape, x.dtype) for name, x in layouts.items())
    problem = Problem(*stand_ins, causal=causal)
    plans, memory = list(GPU_RUNGS[rung].plans(problem, device.current())), TorchMemory(0)
    with ThreadPoolExecutor() as pool:  # each compiles a kernel
        prepared = pool.map(lambda plan: PreparedCall(plan, problem, layouts, memory, []), plans)

    def run(call: PreparedCall) -> Any:
        return call(dict(addresses))[0]

    pairs = zip(plans, prepared, strict=True)
    return {f"{rung}, {plan.label}": (partial(run, call), arrays) for plan, call in pairs}


def _validated(contenders: Contenders, case: Case) -> tuple[dict[str, Call], dict[str, Any]]:
    """Those whose sampled rows are within the bound, and what is wrong with the others."""
    right, wrong = {}, {}
    for name, (call, arrays) in contenders.items():
        q, k, v = (array[-1:, -1:] for array in arrays)
        options: dict[str, Any] = {"causal": case.causal, "past_len": "end"}
        options["precision"] = "nvidia-fp8" if q.dtype == FP8 else None
        try:
            out = call()[-1:, -1:, -CHECKED_ROWS:]
            al.assert_attention_close(out, q[:, :, -CHECKED_ROWS:], k, v, **options)
            right[name] = call
        except (AssertionError, RuntimeError) as error:
            wrong[name] = {"wrong": str(error)}
    return right, wrong


def alternate(calls: Mapping[str, Call], rounds: int) -> dict[str, list[float]]:
    """Each contender's seconds on the device per call, in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    ballast = torch.empty(COPY_BYTES, dtype=torch.uint8, device="cuda")
    for name in back_and_forth(calls, rounds):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(2 * CALLS_A_TURN):  # the host gets ahead meanwhile, so it is not timed
            ballast.zero_()
        calls[name]()
        start.record()
        for _ in range(CALLS_A_TURN):
            calls[name]()
        stop.record()
        stop.synchronize()
        seconds[name].append(start.elapsed_time(stop) / 1e3 / CALLS_A_TURN)
    return seconds


def _ratios(name: str, others: Iterable[str], seconds: dict[str, list[float]]) -> dict[str, float]:
    """How many times as fast as each of the others it is."""
    timed = (other for other in others if other in seconds and other != name)
    return {f"x {other}": paired_ratio(seconds[other], seconds[name]) for other in timed}


def _times(call: Call, kernel_seconds: Sequence[float]) -> dict[str, float]:
    """Of one call on an idle device: its kernels, the host's share, and the whole of it."""
    host, whole = [], []
    for _ in range(2 * CALLS_A_TURN):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        host.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        whole.append(time.perf_counter() - start)
    times = {"kernel us": kernel_seconds, "host us": host, "whole call us": whole}
    return {name: 1e6 * statistics.median(seconds) for name, seconds in times.items()}


def measure(
    rungs: Iterable[str], *, rounds: int = ROUNDS, sweep: bool = False, save: Path | None = None
) -> dict[str, Any]:
    """Every case, on those of the rungs that this GPU can run. `save` gets each as it ends."""
    torch.manual_seed(0)
    able = [rung for rung in rungs if not GPU_RUNGS[rung].why_not_on_device()]
    if sweep:
        able = [rung for rung in able if rung != "gpu-simt"]  # it has one plan
    jobs: dict[str, Call] = {
        name: partial(prefill, case, able, rounds, sweep=sweep) for name, case in PREFILL.items()
    }
    if "cuda-mma" in able and not sweep:
        jobs |= {name: partial(decode, case, rounds) for name, case in DECODE.items()}
        jobs |= {name: partial(backward, case, rounds) for name, case in BACKWARD.items()}

    versions = {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    results = {"gpu": device.current().name, **versions, "cases": {}}
    for name, job in jobs.items():
        try:
            results["cases"][name] = job()
        except Exception as error:  # such as a kernel that does not compile, or too little memory
            results["cases"][name] = {"the case": {"wrong": f"{type(error).__name__}: {error}"}}
        if save:
            with replacing(save) as draft:
                draft.write_text(json.dumps(results, indent=2), encoding="utf-8")
    return results


def any_is_wrong(results: Mapping[str, Any]) -> bool:
    """Whether one of our own contenders left its bound."""
    every = (each for case in results["cases"].values() for each in case.items())
    return any("wrong" in result and name not in PEERS for name, result in every)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rungs", nargs="*", metavar="RUNG")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--save", type=Path, metavar="FILE")
    measured = measure(**vars(parser.parse_intermixed_args()))
    print(json.dumps(measured, indent=2))
    raise SystemExit(any_is_wrong(measured))
