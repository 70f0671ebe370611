"""`exact` against PyTorch in float64. The options are spelled out here, without `Problem`."""

import numpy as np
import pytest

import attnladder as al
from support import peer
from support.cases import random_case

torch = peer("torch")


def by_pytorch(arrays, options):
    def tensor(array):
        return torch.from_numpy(np.array(array, np.float64))

    def real(name, array):
        array = tensor(array).transpose(1, 2) if options.get("layout") == "bshd" else tensor(array)
        return array * tensor(options.get(f"{name}_descale", 1))[..., None, None]

    q, k, v = map(real, "qkv", arrays)
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    scale = options.get("scale", dim**-0.5)
    kv_len = tensor(options.get("kv_len", keys)).reshape(-1, 1, 1, 1)
    past = options.get("past_len", 0)
    past = kv_len - queries if isinstance(past, str) else tensor(past).reshape(-1, 1, 1, 1)
    ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + past)
    left, right = (np.inf if side is None else side for side in options.get("window", (None,) * 2))
    keep = (torch.arange(keys) < kv_len) & (ahead >= -left) & (ahead <= right)
    keep = keep & (tensor(options.get("mask", True)) == 1)
    if options.get("causal"):
        keep = keep & (ahead <= 0)

    scores = scale * q @ k.repeat_interleave(heads // k.shape[1], 1).mT
    cap = options.get("softcap")
    added = tensor(options.get("bias", 0)) + (cap * torch.tanh(scores / cap) - scores if cap else 0)
    added = torch.where(keep, added, -np.inf).expand(scores.shape)
    # The sink is one more key, of zeros, whose logit comes from the mask.
    sinks = tensor(options.get("sinks", [-np.inf] * heads)).reshape(-1, 1, 1)
    sinks = sinks.expand(batch, heads, queries, 1)
    k, v = (torch.nn.functional.pad(cache, (0, 0, 0, 1)) for cache in (k, v))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, torch.cat([added, sinks], 3), scale=scale, enable_gqa=True
        )
    lse = torch.cat([scores + added, sinks], 3).logsumexp(3)
    return (out.transpose(1, 2) if options.get("layout") == "bshd" else out).numpy(), lse.numpy()


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_every_option_matches_pytorch(first_seed):
    for seed in range(first_seed, first_seed + 50):
        arrays, options = random_case(seed)
        if not arrays[0].size:
            continue
        options.pop("out_dtype", None)
        ours = al.attention(*arrays, rung="exact", return_lse=True, **options)
        for actual, expected in zip(ours, by_pytorch(arrays, options), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-11, 1e-11, err_msg=f"seed {seed}")
