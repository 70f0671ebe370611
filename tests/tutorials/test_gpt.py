"""The capstone's model: its gradients are those of its loss, and its cache changes nothing."""

import numpy as np
import pytest

import attnladder as al
from attnladder.tutorials.gpt import GPT


def forward(q, k, v, causal):
    return al.attention(q, k, v, causal=causal, return_lse=True, rung="exact")


def backward(*args):
    return al.attention_backward(*args[:-1], causal=args[-1], rung="exact")


def test_each_gradient_is_the_slope_of_the_loss():
    rng, model = np.random.default_rng(0), GPT(dim=4)
    model.weights = {name: 3 * each.astype(float) for name, each in model.weights.items()}
    tokens = rng.integers(20, size=(2, 9))
    model.loss(tokens, forward, backward)
    for name, gradient in dict(model.gradients).items():
        start, nudge, losses = model.weights[name], 1e-7 * rng.standard_normal(gradient.shape), []
        for sign in 1, -1, 0:
            model.weights[name] = start + sign * nudge
            losses.append(model.loss(tokens, forward, backward))
        assert (losses[0] - losses[1]) / 2 == pytest.approx((gradient * nudge).sum(), rel=1e-4)
    assert model.gradients.keys() == model.weights.keys()


class Cache:
    def __init__(self, *sizes):
        self.cache = al.KVCache(*sizes, page_size=1)
        self.request = self.cache.new()

    def append(self, k, v):
        self.cache.append(self.request, k, v)

    def attend(self, q):
        return self.cache.attend(self.request, q)


def test_decoding_writes_what_reading_everything_again_would():
    model, again = GPT(), "def "
    model.weights = {name: 4 * each for name, each in model.weights.items()}  # sharp attention
    for _ in range(12):
        again = model.generate(again, 1, Cache, temperature=0)
    assert model.generate("def ", 12, Cache, temperature=0) == again
    assert len(set(again)) > 6


@pytest.mark.parametrize("prompt", ["", "naïve"])
def test_a_prompt_must_be_ascii(prompt):
    with pytest.raises(al.ArgumentError, match="ASCII"):
        GPT().generate(prompt, 1, Cache)
