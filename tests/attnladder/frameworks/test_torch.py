"""`attention` as an op of PyTorch."""

import runpy

import numpy as np
import pytest

import attnladder as al
from attnladder import adapters, foreign
from support import ROOT, peer
from support.processes import run_python
from support.training import both_passes, training_case

torch = peer("torch")
TILES = al.Config(qk=al.Product(block_q=2))
sdpa = torch.nn.functional.scaled_dot_product_attention


def leaves(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def operands(queries=5, keys=9, dtype=torch.float32):
    return leaves((2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8), dtype=dtype)


def with_gradients(function, *inputs):
    """A function's result, and the gradients of a loss that weighs every element differently."""
    result = function(*inputs)
    weights = torch.arange(result.numel()).cos().reshape(result.shape)
    return result, *torch.autograd.grad((result * weights).sum(), inputs)


@pytest.mark.parametrize("seed", range(24))
def test_autograd_gives_the_bits_of_attention_backward(seed):
    (grad_out, *arrays), options, extras = training_case(seed)
    expected = both_passes("auto", grad_out, *arrays, **options | {"threads": 1}, **extras)
    given = dict(zip("qkv", arrays, strict=True)) | options | {"threads": 1}

    def tensor(array):
        return foreign.converter("torch")(array.copy())

    # The other options stay NumPy's, as does any operand but q whose gradient is not wanted.
    given |= {
        name: tensor(given[name]).requires_grad_(name in extras["wrt"])
        for name in ("q", *extras["wrt"])
    }
    results, grads = al.attention(**given, return_lse=True), [tensor(grad_out)]
    grads += [tensor(extras["grad_lse"])] if "grad_lse" in extras else []
    found = torch.autograd.grad(results[: len(grads)], [given[x] for x in extras["wrt"]], grads)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(foreign.to_numpy(actual), wanted, strict=True)


@pytest.mark.parametrize("rung", ["exact", "auto"])
def test_gradcheck(rung):
    inputs = leaves((1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 3), (3, 4), (2,), dtype=torch.float64)
    options = {"causal": True, "past_len": "end", "softcap": 2.0, "return_lse": True, "rung": rung}
    assert torch.autograd.gradcheck(
        lambda q, k, v, bias, sinks: al.attention(q, k, v, bias=bias, sinks=sinks, **options),
        inputs,
    )


class Recorder(peer("torch.utils._python_dispatch").TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attnladder":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"window": (3, None), "past_len": 2, "scale": 0.3, "out_dtype": "f32"}),
        (torch.float16, {"kv_len": torch.tensor([9, 4]), "rung": "exact"}),
    ],
)
def test_opcheck(dtype, options):
    q, k, v, bias = *operands(dtype=dtype), *leaves((5, 9))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with Recorder() as recorder:
        al.attention(q, k, v, bias=bias, layout="bshd", **options).sum().backward()
    (forward, arguments), (backward, given) = recorder.calls
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments[0]]
    torch.library.opcheck(forward, (tensors, *arguments[1:]))
    torch.library.opcheck(backward, ([x.detach() for x in given[0]], *given[1:]))


def ours_with_options(q, k, v):
    options = {"causal": True, "past_len": k.shape[2] - q.shape[2], "window": (6, None)}
    out, lse = al.attention(q, k, v, scale=q.shape[3] ** -0.4, return_lse=True, **options)
    return out + lse[..., None]


def our_sdpa(q, k, v):
    return adapters.scaled_dot_product_attention(q, k, v, k[:, :1, None, :, 0], enable_gqa=True)


def our_flash(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    slopes = torch.arange(4) / 8
    return adapters.flash_attn_func(q, k, v, causal=True, window_size=(5, -1), alibi_slopes=slopes)


def our_backward(q, k, v):
    options = {"config": TILES, "out_dtype": q.dtype}
    q, k, v = q.detach(), k.detach(), v.detach()
    results = al.attention(q, k, v, return_lse=True, **options)
    return al.attention_backward(q, q, k, v, *results, wrt=["k"], **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("function", [ours_with_options, our_sdpa, our_flash])
def test_one_graph_serves_every_length(function):
    torch._dynamo.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in ((5, 9), "default"), ((7, 21), "fail_on_recompile"):
        inputs = operands(*sizes, dtype=torch.bfloat16)
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled, *inputs)
        torch.testing.assert_close(found, with_gradients(function, *inputs))


@pytest.mark.slow
def test_the_backward_pass_compiles_too():
    compiled = torch.compile(our_backward, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*operands()), our_backward(*operands()))


@pytest.mark.slow
def test_a_first_use_under_the_default_compiler():
    run_python("""
        import torch, attnladder as al
        def step(x):
            with torch.autocast("cpu"):
                return al.attention(x, x, x, causal=True)
        x = torch.randn(1, 2, 40, 16, requires_grad=True)
        found, expected = torch.compile(step, fullgraph=True)(x), step(x)
        assert found.dtype == torch.bfloat16 and torch.equal(found, expected)
        gradients = (torch.autograd.grad(each, x, expected) for each in (found, expected))
        torch.testing.assert_close(*gradients)
    """)


def test_autocast_narrows_q_k_and_v_but_not_the_bias():
    q, k, v, bias = *operands(), *leaves((5, 9))
    with torch.autocast("cpu", torch.bfloat16):
        out = al.attention(q, k, v, bias=bias)
        assert adapters.scaled_dot_product_attention(q, q, q).dtype == torch.bfloat16
        assert al.attention(*operands(dtype=torch.float64)).dtype == torch.float64
    assert torch.equal(out, al.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), bias=bias))
    assert {x.dtype for x in torch.autograd.grad(out.sum(), (q, k, v, bias))} == {torch.float32}


def test_tensors_with_no_contents_give_shapes():
    q, k = torch.empty(2, 5, 4, 8, device="meta"), torch.empty(2, 9, 2, 8, device="meta")
    out, lse = al.attention(q, k, k[..., :3], layout="bshd", out_dtype="f16", return_lse=True)
    assert (out.shape, out.dtype, lse.shape) == ((2, 5, 4, 3), torch.float16, (2, 4, 5))


def test_a_gradient_for_each_sample():
    q, k, v = (x.detach() for x in operands())

    def per_sample(attend):
        gradient = torch.func.grad(lambda q, k: attend(q[None], k, v[:1]).square().sum(), (0, 1))
        return torch.vmap(gradient, (0, None))(q, k[:1])

    def by_formula(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return (q @ k.mT / 8**0.5).softmax(3) @ v

    torch.testing.assert_close(per_sample(al.attention), per_sample(by_formula))


def test_what_has_no_derivative_is_refused_and_never_zero():
    q, k, v = operands()
    with pytest.raises(al.RefusalError, match="a gradient of scale is needed"):
        al.attention(q, k, v, scale=leaves(())[0])
    with pytest.raises(al.RefusalError, match=r"cython-scalar.* no backward pass"):
        al.attention(q, k, v, rung="cython-scalar").sum().backward()
    (grad_q,) = torch.autograd.grad(al.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(al.RefusalError, match="no second derivative"):
        grad_q.sum().backward()
    first = torch.func.grad(lambda q: al.attention(q, k, v).sum())
    with pytest.raises(al.RefusalError, match="no second derivative"):
        torch.func.grad(lambda q: first(q).sum())(q)
    with pytest.raises(al.RefusalError, match="q has a tangent"):
        torch.func.jvp(lambda q: al.attention(q, k, v), (q,), (q,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"casual": True}, "did you mean 'causal'"),
        ({"grad_out": 1}, "unexpected keyword argument 'grad_out'"),
        ({"kv_len": 10}, "beyond the cache"),
        ({"mask": object()}, "mask must be an array"),
        ({"config": 3}, "config must be"),
    ],
)
def test_errors_are_our_own(options, message):
    with pytest.raises(al.AttnladderError, match=message):
        al.attention(*operands(), **options)


@pytest.mark.parametrize("mask_shape", [None, (9,), (4, 5, 9), (3, 1, 1, 5, 9), (1, 1, 4, 1, 9)])
def test_the_sdpa_adapter_trains_as_pytorch_does(mask_shape):
    shapes = (3, 2, 5, 4, 8), (2, 2, 9, 8), (3, 1, 2, 9, 6), *([mask_shape] if mask_shape else [])

    def through(attend):
        def function(q, k, v, *mask):
            masks = [x.expand(3, 2, 4, 5, 9) for x in mask] if attend is sdpa else mask
            return attend(q.transpose(2, 3), k, v, *masks, is_causal=not mask, enable_gqa=True)

        return with_gradients(function, *leaves(*shapes))

    torch.testing.assert_close(through(adapters.scaled_dot_product_attention), through(sdpa))


def test_the_flash_adapter_trains_as_its_formula_does():
    def by_formula(q, k, v):
        behind = torch.arange(4, 9)[:, None] - torch.arange(9)
        bias = -torch.arange(4)[:, None, None] / 8 * behind
        bias = bias.masked_fill((behind < 0) | (behind > 5), -torch.inf)
        return sdpa(q, k, v, bias, enable_gqa=True).transpose(1, 2)

    torch.testing.assert_close(*(with_gradients(f, *operands()) for f in (our_flash, by_formula)))
    with pytest.raises(al.RefusalError, match=r"dropout_p is 0\.1"):
        adapters.flash_attn_func(*operands(), dropout_p=0.1)


@pytest.mark.slow
def test_the_examples_gpt_learns_as_it_does_on_pytorchs_attention(capsys):
    runpy.run_path(str(ROOT / "examples/train_gpt.py"))["main"](steps=20, batch=1)
    *_, last_step, _, _ = capsys.readouterr().out.splitlines()
    _, ours, theirs = map(float, last_step.split())
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours < 4  # from log(256), which is 5.5
