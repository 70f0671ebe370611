"""Serve requests that join and leave, from one paged and quantised cache, and check every step.

    python examples/continuous_batching.py --dtype mxfp4

Each step is one packed call: a chunk of the prompt for each request that is still reading its
prompt, and one token for each that is replying. There is no model, so Q, K and V are random.
"""

from collections import deque
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import typer

import attnladder as al

HEADS, KV_HEADS, DIM = 8, 2, 64
PAGE_SIZE, PAGES = 16, 48
CHUNK = 48  # a long prompt is read in pieces, so that it does not hold up the others' replies


@dataclass
class Request:
    prompt: int
    reply: int
    name: int = -1  # in the cache, once it is admitted

    @property
    def pages(self) -> int:
        """The pages that it will have at its end."""
        return -(-(self.prompt + self.reply) // PAGE_SIZE)

    def next_tokens(self, held: int) -> int:
        return min(CHUNK, self.prompt - held) if held < self.prompt else 1


def step(cache: al.KVCache, running: list[Request], rng: np.random.Generator) -> list[int]:
    """Move every request on, and return how many tokens each took."""
    names = [request.name for request in running]
    counts = [request.next_tokens(cache.length(request.name)) for request in running]
    offsets = np.cumsum([0, *counts])
    q = rng.standard_normal((offsets[-1], HEADS, DIM), np.float32)
    k, v = rng.standard_normal((2, offsets[-1], KV_HEADS, DIM), np.float32)

    cache.append(names, k, v, layout="thd", cu_seqlens=offsets)
    out = cache.attend(names, q, layout="thd", cu_seqlens_q=offsets)
    # The oracle reads the same pages and scales, so quantising is no excuse for an error.
    stored = cache.arguments(names, layout="thd")
    al.assert_attention_close(
        out, q, **stored, layout="thd", cu_seqlens_q=offsets, causal=True, past_len="end"
    )
    return counts


def main(requests: Annotated[int, typer.Option(min=1)] = 16, dtype: str = "int8") -> None:
    """`dtype` is how the cache is stored: int8, e4m3fn, mxfp8, mxfp4, nvfp4, or any float."""
    rng = np.random.default_rng(0)
    cache = al.KVCache(KV_HEADS, DIM, PAGES * PAGE_SIZE, dtype=dtype, page_size=PAGE_SIZE)
    sizes = rng.integers((1, 1), (250, 25), (requests, 2)).tolist()
    waiting = deque(Request(prompt, reply) for prompt, reply in sizes)
    running: list[Request] = []

    print("waiting  free pages  each request's tokens in the step")
    while waiting or running:
        # A request joins only if it can finish, so none has to be thrown out when the pool fills.
        while waiting and sum(each.pages for each in [*running, waiting[0]]) <= PAGES:
            running.append(waiting.popleft())
            running[-1].name = cache.new()
        counts = step(cache, running, rng)
        print(f"{len(waiting):7}  {cache.free_pages:10}  {counts}")
        for request in running.copy():
            if cache.length(request.name) == request.prompt + request.reply:
                cache.free(request.name)
                running.remove(request)
    print(f"Served {requests} requests. {cache.free_pages} of {PAGES} pages are free.")


if __name__ == "__main__":
    typer.run(main)
