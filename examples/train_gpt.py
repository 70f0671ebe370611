"""Train a small GPT twice, on our attention and on PyTorch's, and compare the losses.

    python examples/train_gpt.py

The two models start from the same weights and take turns on the same batches. They learn to
predict the next byte of Python's language reference, which comes with Python.
"""

import copy
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Annotated

import torch
import typer
from torch import Tensor, nn

import attnladder as al

LAYERS, HEADS, WIDTH, CONTEXT, BYTES = 4, 4, 128, 256, 256
TOLERANCE = 0.01  # of the loss: the two round differently, and training magnifies that

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # each is (batch, length, heads, dim)


def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return al.attention(q, k, v, causal=True, layout="bshd")


def pytorchs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (3, HEADS, -1)).unbind(2)
        x = x + self.from_heads(attend(q, k, v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(BYTES, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.to_logits = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, text: Tensor, attend: Attend) -> Tensor:
        """The loss on (batch, CONTEXT + 1) bytes."""
        x = nn.functional.embedding(text[:, :-1], self.tokens) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        return nn.functional.cross_entropy(self.to_logits(x).flatten(0, 1), text[:, 1:].flatten())


class Run:
    """One model, as it is trained."""

    def __init__(self, model: GPT, attend: Attend) -> None:
        self.model, self.attend = copy.deepcopy(model), attend
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, text: Tensor) -> None:
        start = time.perf_counter()
        loss = self.model(text, self.attend)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)


def main(
    steps: Annotated[int, typer.Option(min=1)] = 200,
    batch: Annotated[int, typer.Option(min=1)] = 12,
) -> None:
    """Exits with 1 if the losses ever differ by more than 1%."""
    torch.manual_seed(0)
    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, CONTEXT + 1, 1)
    model = GPT()
    our_run, their_run = Run(model, ours), Run(model, pytorchs)
    turns = [our_run, their_run]
    print("step  attnladder  PyTorch")
    for step in range(1, steps + 1):
        text = windows[torch.randint(len(windows), (batch,))]
        for run in turns:
            run.step(text)
        turns.reverse()
        if step in (1, steps) or step % 20 == 0:
            print(f"{step:4}  {our_run.losses[-1]:10.5f}  {their_run.losses[-1]:7.5f}", flush=True)

    our_time, their_time = (statistics.median(run.seconds) * 1e3 for run in (our_run, their_run))
    print(f"A step takes {our_time:.0f} ms, and {their_time:.0f} ms on PyTorch's attention.")
    gap = (torch.tensor(our_run.losses) / torch.tensor(their_run.losses) - 1).abs().max()
    print(f"The losses differ by at most {gap:.1e} of their size.")
    if not gap <= TOLERANCE:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
