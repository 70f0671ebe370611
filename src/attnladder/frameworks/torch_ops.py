"""The ops `attnladder::attention` and `attnladder::attention_backward` of `torch.library`.

An op takes only tensors, numbers and strings. So that these two need not list the options again, a
call is packed as its tensors, its integers, its floats, and a template that says where each goes:

    attention(q, k, v, causal=True, window=(127, None), scale=0.1)
    [q, k, v], [127], [0.1], "(('q', '<tensor>'), ..., ('window', ('<int>', None)), ...)"

The numbers stay out of the template so that `torch.compile` can leave them symbolic.
"""

import ast
import ctypes
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch

from attnladder import api, foreign
from attnladder.frameworks.results import forward_dtypes, refuse_other_gradients
from attnladder.reference.core import arguments
from attnladder.reference.core.backward_problem import checked_wrt
from attnladder.reference.core.config import Config, Product, checked_config
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError, RefusalError
from attnladder.reference.core.formats import float_dtype
from attnladder.reference.core.options import OPTIONS
from attnladder.reference.core.views import stored

_SCHEMA = "(Tensor[] tensors, SymInt[] integers, float[] floats, str template) -> Tensor[]"
_TENSOR, _INT, _FLOAT = "<tensor>", "<int>", "<float>"
_AUTOCAST = torch.float32, torch.float16, torch.bfloat16


def attend(rung: str, given: dict[str, Any]) -> list[Any]:
    """What `api.compute` returns, by way of an op."""
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise RefusalError(
                f"{name} has a tangent, and attnladder has no forward-mode derivative"
            )
    if "grad_out" in given:
        return _call(attention_backward, rung, given)

    if torch.is_grad_enabled():
        refuse_other_gradients([name for name, tensor in tensors.items() if tensor.requires_grad])
    device = given["q"].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        cast = [name for name in "qkv" if name in tensors and tensors[name].dtype in _AUTOCAST]
        given = given | {name: tensors[name].to(narrow) for name in cast}
    return _call(attention, rung, given)


def _call(op: Any, rung: str, given: dict[str, Any]) -> list[Any]:
    tensors, *rest = _packed({"rung": rung, **given})
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return list(op(tensors, *rest))
    return list(_UnderTransforms.apply(_Rest(op, rest), *tensors))


def compute(rung: str, return_lse: bool, given: dict[str, Any]) -> list[Any]:
    """`api.compute` between PyTorch's own ops: with as many threads, and if it can on the same."""
    if given.get("threads") is None:
        given = given | {"threads": torch.get_num_threads()}
    return api.compute(rung, return_lse, given, team=_team())


@cache
def _team() -> int:
    """The entry to PyTorch's own threads, which are awake between its ops; 0 without OpenMP."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(entry or 0, ctypes.c_void_p).value or 0


# Packing a call. `torch.compile` traces all of this.


def _packed(call: dict[str, Any]) -> tuple[list[Any], list[int], list[float], str]:
    lists: dict[str, list[Any]] = {_TENSOR: [], _INT: [], _FLOAT: []}
    template: list[tuple[str, Any]] = []
    for name, value in call.items():
        if value is None:
            continue
        if name == "config":
            template.append((name, astuple(checked_config(value))))
        elif name == "out_dtype" and not isinstance(value, str):
            is_torchs = isinstance(value, torch.dtype)
            template.append((name, str(value) if is_torchs else float_dtype(value, name).name))
        else:
            template.append((name, _taken_apart(name, value, lists)))
    return lists[_TENSOR], lists[_INT], lists[_FLOAT], repr(tuple(template))


def _taken_apart(name: str, value: Any, lists: dict[str, list[Any]]) -> Any:
    """Move a value's tensors and numbers to `lists`, and return what is left."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, tuple | list):
        return tuple([_taken_apart(name, item, lists) for item in value])
    if isinstance(value, np.generic):
        return _taken_apart(name, value.item(), lists)
    if isinstance(value, int | torch.SymInt):
        kind = _INT
    elif isinstance(value, float | torch.SymFloat):
        kind = _FLOAT
    else:
        kind, value = _TENSOR, _as_tensor(name, value)
    lists[kind].append(value)
    return kind


def _as_tensor(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    if torch.compiler.is_compiling():
        return torch.as_tensor(value)
    array = arguments.as_array(name, foreign.to_numpy(value))
    if array.dtype.kind in "OSU":
        raise ArgumentTypeError(f"{name} must be an array or a number, not {value!r}")
    # A copy, since PyTorch takes no negative strides. A broadcast stays one.
    copy = np.array(stored(array), array.dtype.newbyteorder("="), order="C")
    return foreign.converter("torch")(copy).expand(array.shape)


def _unpacked(
    tensors: list[Any], integers: list[int], floats: list[float], template: str
) -> tuple[str, dict[str, Any]]:
    """The rung, and the other arguments."""
    sources = {_TENSOR: iter(tensors), _INT: iter(integers), _FLOAT: iter(floats)}

    def filled(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(filled, value))
        return next(sources[value]) if value in sources else value

    given = {name: filled(value) for name, value in _parsed(template)}
    if "config" in given:
        qk, pv = (Product(instruction=a, block_q=b, block_kv=c) for a, b, c in given["config"])
        given["config"] = Config(qk=qk, pv=pv)
    return given.pop("rung"), given


_parsed = lru_cache(256)(ast.literal_eval)


# The ops.


def _run(tensors: list[Any], integers: list[int], floats: list[float], template: str) -> list[Any]:
    rung, given = _unpacked(tensors, integers, floats, template)
    return compute(rung, True, given)


attention = torch.library.custom_op("attnladder::attention", _run, mutates_args=(), schema=_SCHEMA)
attention_backward = torch.library.custom_op(
    "attnladder::attention_backward", _run, mutates_args=(), schema=_SCHEMA
)


def _fake_forward(*packed: Any) -> list[Any]:
    """Results with no contents. Sizes may be symbolic, so most checks wait for the real call."""
    rung, given = _unpacked(*packed)
    q, v = given["q"], given["v"]
    for name in given.keys() - {"q", "k", "v", *OPTIONS}:
        raise arguments.unknown_option(name, OPTIONS)
    layout = given.get("layout", "bhsd")
    for name, operand in ("q", q), ("v", v):
        axes = 3 if layout == "thd" and (name == "q" or "page_table" not in given) else 4
        if operand.ndim != axes:
            raise ArgumentError(f"{name} has shape {tuple(operand.shape)}; it needs {axes} axes")
    rows = (q if layout == "bhsd" else q.transpose(-3, -2)).shape[:-1]
    out, lse = (getattr(torch, dtype.name) for dtype in forward_dtypes(rung, given))
    return [q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=out), q.new_empty(rows, dtype=lse)]


def _fake_backward(*packed: Any) -> list[Any]:
    rung, given = _unpacked(*packed)
    operands = [given[name] for name in checked_wrt(given["wrt"], given)]
    return [
        given["q"].new_empty(
            x.shape, dtype=x.dtype if x.is_floating_point() and rung != "exact" else torch.float64
        )
        for x in operands
    ]


def _in_turn(op: Any, info: Any, axes: Any, tensors: list[Any], *rest: Any) -> Any:
    """`vmap`, as one call for each entry of the mapped axis."""
    calls = [
        op(
            [
                x if axis is None else x.select(axis, i)
                for x, axis in zip(tensors, axes[0], strict=True)
            ],
            *rest,
        )
        for i in range(info.batch_size)
    ]
    results = [torch.stack(each) for each in zip(*calls, strict=True)]
    return results, [0] * len(results)


attention.register_fake(_fake_forward)
attention_backward.register_fake(_fake_backward)
attention.register_vmap(partial(_in_turn, attention))
attention_backward.register_vmap(partial(_in_turn, attention_backward))


# Autograd.


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    tensors, *ctx.rest = inputs
    ctx.save_for_backward(*tensors, *output)


def _gradients(ctx: Any, needed: list[bool], grads: Sequence[Any]) -> list[Any]:
    """One for each of the call's tensors, or None where it is not needed."""
    slots = dict(_parsed(ctx.rest[-1]))
    if "grad_out" in slots:
        raise RefusalError("attnladder has no second derivative")
    *tensors, out, lse = ctx.saved_tensors
    _, places = _unpacked(list(range(len(tensors))), *ctx.rest)
    wrt = [name for name, slot in slots.items() if slot == _TENSOR and needed[places[name]]]
    refuse_other_gradients(wrt)

    rung, given = _unpacked(tensors, *ctx.rest)
    given |= {"grad_out": grads[0], "out": out, "lse": lse, "grad_lse": grads[1], "wrt": wrt}
    gradients = [None] * len(tensors)
    for name, gradient in zip(wrt, _call(attention_backward, rung, given), strict=True):
        gradients[places[name]] = gradient.to(given[name])
    return gradients


def _backward(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
    integers, floats, _ = ctx.rest  # PyTorch takes an empty list for one of tensors
    gradients = _gradients(ctx, ctx.needs_input_grad[0], grads)
    return gradients, None if integers else [], None if floats else [], None


attention.register_autograd(_backward, setup_context=_keep)
attention_backward.register_autograd(_backward, setup_context=_keep)


@dataclass
class _Rest:
    """An op, and its arguments but for the tensors."""

    op: Any
    arguments: list[Any]


class _UnderTransforms(torch.autograd.Function):  # type: ignore[misc]
    """The same for `torch.func`, which cannot differentiate an op of `torch.library`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rest: _Rest, *tensors: Any) -> tuple[Any, ...]:
        return tuple(rest.op(list(tensors), *rest.arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _keep(ctx, (inputs[1:], *inputs[0].arguments), output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], grads)
