"""A small GPT in NumPy, which is given its attention: the model of the capstone.

Each layer is a function that returns its result and a function `back`. Given the gradient of that
result, `back` returns the gradients of the inputs. So the backward pass is those, last first.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.formats import F32, Array

__all__ = ["GPT", "text"]

TOKENS = 128  # a token is an ASCII character
Forward = Callable[..., Sequence[Array]]  # (q, k, v, causal) -> (out, lse)
Backward = Callable[..., Sequence[Array]]  # (grad_out, q, k, v, out, lse, causal) -> three arrays
Layer = tuple[Array, Callable[[Array], Array]]
Attend = Callable[[int, Array, Array, Array], tuple[Array, Any]]


@cache
def text() -> str:
    """What it learns: Python's language reference, which comes with Python."""
    words = " ".join(topics.values()).encode("ascii", "ignore").decode().split()
    return " ".join(word for word in words if any(map(str.isalpha, word)))


def _encoded(characters: str) -> Array:
    if not characters or not characters.isascii():
        raise ArgumentError(f"the model reads one or more ASCII characters, not {characters!r}")
    return np.frombuffer(characters.encode(), np.uint8).astype(np.intp)


def _normalise(x: Array) -> Layer:
    """Each token's vector, scaled to a root mean square of 1."""
    size = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    y = x / size
    return y, lambda grad: (grad - y * (grad * y).mean(-1, keepdims=True)) / size


def _rotate(x: Array, positions: Array) -> Array:
    """Rotary positions: pairs of channels turn by an angle that grows with the position."""
    half = x.shape[3] // 2
    angles = positions[:, None] * 100.0 ** -(np.arange(half) / half)
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=3)


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


class GPT:
    """The same seed gives the same weights, and the same batches."""

    def __init__(
        self, seed: int = 0, *, layers: int = 2, heads: int = 4, kv_heads: int = 2, dim: int = 16
    ) -> None:
        self.layers, self.heads, self.kv_heads, self.dim = layers, heads, kv_heads, dim
        self._rng = np.random.default_rng(seed)
        width = heads * dim
        shapes = {"embed": (TOKENS, width), "unembed": (width, TOKENS)}
        for layer in range(layers):
            shapes[f"qkv{layer}"] = width, (heads + 2 * kv_heads) * dim
            shapes[f"join{layer}"] = width, width
            shapes[f"widen{layer}"] = width, 3 * width
            shapes[f"narrow{layer}"] = 3 * width, width
        self.weights: dict[str, Array] = {
            name: self._rng.standard_normal(shape, F32) * 0.5 / shape[0] ** 0.5
            for name, shape in shapes.items()
        }
        self.gradients: dict[str, Array] = {}

    def loss(self, tokens: Array, forward: Forward, backward: Backward) -> float:
        """The mean surprise at each next token of (batch, length), in nats. Sets `gradients`."""

        def attend(_: int, q: Array, k: Array, v: Array) -> tuple[Array, Any]:
            out, lse = forward(q, k, v, True)
            return out, lambda grad_out: backward(grad_out, q, k, v, out, lse, True)

        logits, back = self._logits(tokens[:, :-1], 0, attend)
        probs = _softmax(logits)
        right = (*np.indices(probs.shape[:2]), tokens[:, 1:])
        surprise = -np.log(probs[right])
        probs[right] -= 1
        back(probs / surprise.size)
        return float(surprise.mean())

    def train(
        self,
        forward: Forward,
        backward: Backward,
        steps: int,
        *,
        batch: int = 8,
        context: int = 96,
        rate: float = 0.01,
    ) -> Iterator[float]:
        """Yields the loss at each step of Adam, whose rate falls to 0 by the last."""
        windows = np.lib.stride_tricks.sliding_window_view(_encoded(text()), context + 1)
        moments = {name: np.zeros((2, *each.shape), F32) for name, each in self.weights.items()}
        for step in range(1, steps + 1):
            tokens = windows[self._rng.integers(len(windows), size=batch)]
            loss = self.loss(tokens, forward, backward)
            stride = rate * (1 - (step - 1) / steps) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
            for name, (mean, square) in moments.items():
                mean += 0.1 * (self.gradients[name] - mean)
                square += 0.01 * (self.gradients[name] ** 2 - square)
                self.weights[name] -= stride * mean / (np.sqrt(square) + 1e-7)
            yield loss

    def generate(
        self,
        prompt: str,
        count: int,
        new_cache: Callable[[int, int, int], Any],
        *,
        temperature: float = 0.6,
        seed: int = 0,
    ) -> str:
        """The prompt and `count` more characters. A temperature of 0 takes the likeliest.

        `new_cache(kv_heads, dim, capacity)` makes a layer's cache, with `append(k, v)` and
        `attend(q)`. The prompt goes through it at once, and then one token at a time.
        """
        capacity, rng = len(prompt) + count, np.random.default_rng(seed)
        caches = [new_cache(self.kv_heads, self.dim, capacity) for _ in range(self.layers)]

        def attend(layer: int, q: Array, k: Array, v: Array) -> tuple[Array, Any]:
            caches[layer].append(k, v)
            return caches[layer].attend(q), None

        written, new = prompt, prompt
        for _ in range(count):
            logits, _back = self._logits(_encoded(new)[None], len(written) - len(new), attend)
            # The largest of the logits plus Gumbel noise is a sample of their softmax.
            new = chr(int(np.argmax(logits[0, -1] + temperature * rng.gumbel(size=TOKENS))))
            written += new
        return written

    def _logits(self, tokens: Array, first: int, attend: Attend) -> tuple[Array, Any]:
        positions = first + np.arange(tokens.shape[1])
        x = self.weights["embed"][tokens]
        branches: list[Callable[[Array], Array]] = []
        for layer in range(self.layers):
            mixed, back_mixed = self._mix_tokens(x, layer, positions, attend)
            thought, back_thought = self._mix_channels(x + mixed, layer)
            x = x + mixed + thought
            branches += back_mixed, back_thought
        normal, back_normal = _normalise(x)
        logits, back_logits = self._linear(normal, "unembed")

        def back(grad_logits: Array) -> None:
            grad = back_normal(back_logits(grad_logits))
            for branch in reversed(branches):
                grad = grad + branch(grad)
            one_hot = np.eye(TOKENS, dtype=grad.dtype)[tokens.ravel()]
            self.gradients["embed"] = one_hot.T @ grad.reshape(tokens.size, -1)

        return logits, back

    def _mix_tokens(self, x: Array, layer: int, positions: Array, attend: Attend) -> Layer:
        def as_heads(wide: Array) -> Array:  # (B, T, heads * D) -> (B, heads, T, D)
            return wide.reshape(*x.shape[:2], -1, self.dim).swapaxes(1, 2).copy()

        def as_wide(heads: Array) -> Array:
            return heads.swapaxes(1, 2).reshape(*x.shape[:2], -1).astype(x.dtype, copy=False)

        normal, back_normal = _normalise(x)
        qkv, back_qkv = self._linear(normal, f"qkv{layer}")
        q, k, v = np.split(as_heads(qkv), [self.heads, self.heads + self.kv_heads], axis=1)
        out, back_attention = attend(layer, _rotate(q, positions), _rotate(k, positions), v.copy())
        joined, back_joined = self._linear(as_wide(out), f"join{layer}")

        def back(grad: Array) -> Array:
            grad_q, grad_k, grad_v = back_attention(as_heads(back_joined(grad)))
            turned_back = _rotate(grad_q, -positions), _rotate(grad_k, -positions), grad_v
            return back_normal(back_qkv(as_wide(np.concatenate(turned_back, axis=1))))

        return joined, back

    def _mix_channels(self, x: Array, layer: int) -> Layer:
        normal, back_normal = _normalise(x)
        wide, back_wide = self._linear(normal, f"widen{layer}")
        narrow, back_narrow = self._linear(np.maximum(wide, 0), f"narrow{layer}")
        return narrow, lambda grad: back_normal(back_wide(back_narrow(grad) * (wide > 0)))

    def _linear(self, x: Array, name: str) -> Layer:
        rows, weights = x.reshape(-1, x.shape[2]), self.weights[name]

        def back(grad: Array) -> Array:
            grad = grad.reshape(len(rows), -1)
            self.gradients[name] = rows.T @ grad
            return np.asarray(grad @ weights.T).reshape(x.shape)

        return (rows @ weights).reshape(*x.shape[:2], -1), back
