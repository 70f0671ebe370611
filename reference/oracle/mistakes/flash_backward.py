"""`FlashBackward`: a sound backward pass in NumPy, cut into steps for a mistake to replace.

It recomputes the logits by `Flash`'s own steps, as a real backward pass repeats the forward's code.
So a forward mistake in one of those steps is a possible mistake here too.
"""

from typing import Any

import numpy as np

from attnladder.reference.core.formats import Array, round_to
from attnladder.reference.core.scores import finite_or_zero
from attnladder.reference.oracle.mistakes.flash import Flash

# The steps of `Flash` that only the forward pass has.
FORWARD_ONLY = frozenset(
    {"attend", "first_max", "raise_max", "shift", "exp", "corrections", "round_probs"}
    | {"descale", "page_table", "sinks", "normalise", "lse", "store"}
)


class FlashBackward(Flash):
    def __call__(  # type: ignore[override]
        self, grad_out: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, **options: Any
    ) -> tuple[Array, ...]:
        self.take(q, k, v, options)
        if self.problem.is_packed:
            grad_out, out = (self.padded("q", x.swapaxes(0, 1)[None]) for x in (grad_out, out))
            lse = self.padded("q", lse[None])
        self.grad_out, self.out, self.given_lse = (
            array.astype(self.working) for array in (grad_out, out, lse)
        )
        with np.errstate(all="ignore"):
            found = self.differentiate()
            return tuple(
                self.packed(name, found[name].astype(getattr(self.problem, name).dtype))
                for name in "qkv"
            )

    def differentiate(self) -> dict[str, Array]:
        problem = self.problem
        visible = np.broadcast_to(self.visible(), (*self.given_lse.shape, problem.keys))
        logits = round_to(self.logits(visible), self.precision.logits)
        probs = self.probs(logits)
        grad_probs = self.grad_out @ self.values(visible).swapaxes(2, 3)
        grad_logits = probs * (grad_probs - self.delta(probs, grad_probs))
        grad_scores = np.where(probs == 0, 0, grad_logits * self.slope())
        probs, grad_scores = (round_to(x, self.precision.probs) for x in (probs, grad_scores))

        k = np.where(np.expand_dims(visible.any(2), 3), self.cache("k"), 0)  # the rest may be NaN
        dq = self.over_keys(grad_scores, k) * self.factor("q")
        dk = self.over_queries(grad_scores, self.load("q")) * self.factor("k")
        dv = self.over_queries(probs, self.grad_out) * self.factor("v")
        return {"q": dq, "k": self.over_group("k", dk), "v": self.over_group("v", dv)}

    # From the logits to their gradient.

    def row_lse(self) -> Array:
        """(B, H, M, 1)."""
        return finite_or_zero(self.given_lse[..., None])

    def probs(self, logits: Array) -> Array:
        return np.asarray(np.exp(logits - self.row_lse()))

    def delta(self, probs: Array, grad_probs: Array) -> Array:
        return np.asarray((self.grad_out * self.out).sum(3, keepdims=True))

    def slope(self) -> Array:
        """The derivative of the cap."""
        if not self.problem.softcap:
            return np.ones((), self.working)
        return np.asarray(1 - np.tanh(self.scores() / self.problem.softcap) ** 2)

    # The three products.

    def over_keys(self, weights: Array, k: Array) -> Array:
        return np.asarray(weights @ k)

    def over_queries(self, weights: Array, rows: Array) -> Array:
        return np.asarray(weights.swapaxes(2, 3) @ rows)

    def factor(self, name: str) -> float:
        return 1.0 if name == "v" else self.scale()

    def over_group(self, name: str, of_each_head: Array) -> Array:
        """From (B, H, N, dim) to the operand's own heads."""
        batch, _, *rest = of_each_head.shape
        total = np.zeros((batch, getattr(self.problem, name).shape[1], *rest), self.working)
        for head, read in enumerate(self.heads_read(name)):
            total[:, read] += of_each_head[:, head]
        return total


def backward_of(model: type[Flash]) -> type[Flash]:
    """The backward pass that recomputes its logits as this forward pass computes them."""
    if issubclass(model, FlashBackward):
        return model
    return FlashBackward if model is Flash else type(model.__name__, (model, FlashBackward), {})
