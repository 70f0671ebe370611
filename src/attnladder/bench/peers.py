"""What people use today, each set up as its own documentation would have it.

Whatever a model would prepare once, such as a mask or a layout, is prepared outside the timing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from attnladder.foreign import as_tensor, to_numpy
from attnladder.reference.core.formats import Array
from attnladder.reference.core.precision import Precision
from attnladder.reference.problem import Problem

MOST_FOLDED_QUERIES = 64
SDPA_PRECISION = Precision()  # it rounds P to Q's format, as most flash kernels do


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    to_array: Callable[[Any], Array] = to_numpy  # from run's result to (B, H, M, Dv)
    precision: Precision | None = None  # where it rounds, if it does not work in f32 throughout


def joined(gradients: Iterable[Any]) -> Array:
    """The `to_array` of a backward pass: its gradients, end to end."""
    return np.concatenate([np.ravel(gradient) for gradient in gradients])


def _additive_mask(problem: Problem) -> Array | None:
    """The band, the mask and the bias as one array, no larger than it has to be."""
    visible = problem.bands[0].visible(range(problem.queries), range(problem.keys))
    if problem.mask is not None:
        visible = visible & _unbroadcast(problem.mask)
    if problem.bias is None and visible.all():
        return None
    bias = 0 if problem.bias is None else _unbroadcast(problem.bias)
    return np.array(np.where(visible, bias, -np.inf), problem.q.dtype, ndmin=4)


def _unbroadcast(array: Array) -> Array:
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _group(problem: Problem) -> int:
    return int(problem.heads // problem.k.shape[1])


def pytorch(problem: Problem, threads: int) -> Contender:
    import torch

    torch.set_num_threads(threads)
    q, k, v = map(as_tensor, (problem.q, problem.k, problem.v))
    if problem.softcap:  # SDPA has no cap, so models that need one spell attention out
        grouped = q.reshape(*k.shape[:2], -1, problem.dim)

        def capped() -> Any:
            scores = (grouped @ k.mT).mul_(problem.scale / problem.softcap)
            probs = scores.tanh_().mul_(problem.softcap).softmax(-1)
            return (probs @ v).view(*q.shape[:3], -1)

        return Contender(capped)

    sdpa = _sdpa(problem)
    return Contender(lambda: sdpa(q, k, v), precision=SDPA_PRECISION)


def pytorch_backward(problem: Problem, grad_out: Array, threads: int) -> Contender:
    """Autograd's step through SDPA, whose forward runs once, outside the timing."""
    import torch

    torch.set_num_threads(threads)
    operands = [torch.from_numpy(x).requires_grad_() for x in (problem.q, problem.k, problem.v)]
    out, given = _sdpa(problem)(*operands), torch.from_numpy(grad_out)
    return Contender(lambda: torch.autograd.grad(out, operands, given, retain_graph=True), joined)


def _sdpa(problem: Problem) -> Callable[..., Any]:
    """PyTorch's function, with the problem's options filled in."""
    import torch

    options: dict[str, Any] = {"enable_gqa": _group(problem) > 1}
    if problem.causal and problem.queries == problem.keys:
        options["is_causal"] = True
    elif (mask := _additive_mask(problem)) is not None:
        options["attn_mask"] = as_tensor(mask)
    return partial(torch.nn.functional.scaled_dot_product_attention, **options)


def pytorch_folded(problem: Problem, threads: int) -> Contender | None:
    """SDPA with each group's heads passed as query rows, so that it reads the cache once."""
    if _group(problem) == 1 or problem.queries > MOST_FOLDED_QUERIES or problem.softcap:
        return None
    import torch

    torch.set_num_threads(threads)
    folded_rows = (*problem.k.shape[:2], _group(problem) * problem.queries)
    q, k, v = map(as_tensor, (problem.q.reshape(*folded_rows, -1), problem.k, problem.v))
    options = {}
    if (mask := _additive_mask(problem)) is not None:
        every_row = np.broadcast_to(mask, (*problem.q.shape[:3], problem.keys))
        options["attn_mask"] = as_tensor(every_row.reshape(*folded_rows, -1).copy())
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return Contender(
        lambda: sdpa(q, k, v, **options),
        lambda out: to_numpy(out).reshape(*problem.q.shape[:3], -1),
        SDPA_PRECISION,
    )


def pytorch_looped(problem: Problem, threads: int) -> Contender:
    """A call for each sequence of a packed batch, with the decodes folded."""
    parts = []
    for band in problem.bands:
        rows, keys = band.q_rows(range(band.q_len)), band.kv_rows(range(band.kv_len))
        arrays = problem.q[:, :, rows], problem.k[:, :, keys], problem.v[:, :, keys]
        own = Problem(*arrays, causal=problem.causal, past_len="end")
        parts.append(pytorch_folded(own, threads) or pytorch(own, threads))

    def to_array(outs: list[Any]) -> Array:
        return np.concatenate(
            [each.to_array(out) for each, out in zip(parts, outs, strict=True)], 2
        )

    return Contender(lambda: [each.run() for each in parts], to_array)


def pytorch_padded(problem: Problem, threads: int) -> Contender:
    """One call, with every sequence of a packed batch padded to the longest."""
    bands, rows, keys = problem.bands, range(problem.queries), range(problem.keys)

    def padded(array: Array, length: int, spans: Iterable[slice]) -> Array:
        whole = np.zeros((len(bands), array.shape[1], length, array.shape[3]), array.dtype)
        for own, span in zip(whole, spans, strict=True):
            own[:, : span.stop - span.start] = array[0, :, span]
        return whole

    def to_array(out: Any) -> Array:
        parts = [own[:, : band.q_len] for own, band in zip(np.asarray(out), bands, strict=True)]
        return np.concatenate(parts, 1)[None]

    q = padded(problem.q, len(rows), (band.q_rows(range(band.q_len)) for band in bands))
    spans = [band.kv_rows(range(band.kv_len)) for band in bands]
    k, v = (padded(cache, len(keys), spans) for cache in (problem.k, problem.v))
    mask = np.stack([band.visible(rows, keys) for band in bands])[:, None]
    return Contender(pytorch(Problem(q, k, v, mask=mask), threads).run, to_array)


def onnx_runtime(problem: Problem, threads: int) -> Contender:
    """GroupQueryAttention, which is causal; for a case that is not, MultiHeadAttention."""
    import onnxruntime

    def by_token(array: Array) -> Array:
        return np.ascontiguousarray(array.swapaxes(1, 2)).reshape(len(array), array.shape[2], -1)

    has_cache = problem.causal or problem.queries == 1
    new = slice(-problem.queries if has_cache else 0, None)
    inputs = {
        "query": by_token(problem.q),
        "key": by_token(problem.k[:, :, new]),
        "value": by_token(problem.v[:, :, new]),
    }
    outputs = {"output": np.empty_like(inputs["query"])}
    attributes = {"num_heads": problem.heads}
    if has_cache:
        inputs["past_key"], inputs["past_value"] = problem.k.copy(), problem.v.copy()
        inputs["seqlens_k"] = np.full(problem.batch, problem.keys - 1, np.int32)
        inputs["total_sequence_length"] = np.array([problem.keys], np.int32)
        # One buffer for past and present, or else it copies the cache on every call.
        outputs |= {"present_key": inputs["past_key"], "present_value": inputs["past_value"]}
        attributes["kv_num_heads"] = problem.k.shape[1]

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    operator = "GroupQueryAttention" if has_cache else "MultiHeadAttention"
    model = _one_node_model(operator, inputs, outputs, attributes)
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for bind, arrays in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run() -> Any:
        session.run_with_iobinding(binding)
        return outputs["output"], inputs  # the binding holds only the inputs' addresses

    shape = problem.batch, problem.queries, problem.heads, -1
    return Contender(run, lambda result: result[0].reshape(shape).swapaxes(1, 2))


def _one_node_model(
    operator: str, inputs: dict[str, Array], outputs: dict[str, Array], attributes: dict[str, Any]
) -> Any:
    from onnx import helper

    def declare(arrays: dict[str, Array]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    node = helper.make_node(operator, inputs, outputs, domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "attention", declare(inputs), declare(outputs))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def unfused_numpy(problem: Problem, threads: int) -> Contender:
    """Two matrix products with the whole score matrix between them, in place where it can be."""
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController()
    q = problem.q.reshape(*problem.k.shape[:2], -1, problem.dim)  # a group's heads, as rows
    mask = _additive_mask(problem)

    def run() -> Any:
        with blas.limit(limits=threads, user_api="blas"):
            scores = (q * problem.scale) @ problem.k.mT
            if mask is not None:
                scores.reshape(*problem.q.shape[:3], -1)[...] += mask
            scores -= scores.max(-1, keepdims=True)
            probs = np.exp(scores, out=scores)
            out = probs @ problem.v / probs.sum(-1, keepdims=True)
            return out.reshape(*problem.q.shape[:3], -1)

    return Contender(run)


Peer = Callable[[Problem, int], Contender | None]
PYTORCH: dict[str, Peer] = {"PyTorch": pytorch, "PyTorch folded": pytorch_folded}
PACKED: dict[str, Peer] = {"PyTorch looped": pytorch_looped, "PyTorch padded": pytorch_padded}
# Unfolded, SDPA would copy the one head of a latent cache for every query head.
LATENT: dict[str, Peer] = {"PyTorch folded": pytorch_folded}
EVERY_PEER: dict[str, Peer] = PYTORCH | {"ONNX Runtime": onnx_runtime, "NumPy": unfused_numpy}
