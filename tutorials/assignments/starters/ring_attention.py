"""Attention across processes. The handout is ring_attention.md.

To try it: mpiexec -n 4 python ring_attention.py
"""

import numpy as np


def positions(rank: int, ranks: int, tokens: int) -> np.ndarray:
    """The positions of the tokens that a rank holds, in the order in which it holds them."""
    raise NotImplementedError


def ring_attention(comm, q, k, v, causal, attention, merge) -> np.ndarray:
    """This rank's rows of the result. Every rank calls it at once.

    Args:
        comm: An mpi4py communicator.
        q: (B, H, T / ranks, D) in float32: the tokens that `positions` gives this rank.
        k: The same.
        v: The same.
        causal: Whether a token sees only those that are not later in the whole sequence.
        attention: `al.attention`, with the options `causal`, `past_len`, `mask` and `return_lse`.
        merge: `al.merge`.
    """
    raise NotImplementedError


def ring_seconds(tokens, ranks, dim, flops_per_second, bytes_per_second, latency) -> float:
    """The modelled time of a balanced causal ring, for one head in float32."""
    raise NotImplementedError


if __name__ == "__main__":
    from mpi4py import MPI

    import attnladder as al

    world = MPI.COMM_WORLD
    whole = np.random.default_rng(0).standard_normal((3, 1, 2, 64 * world.size, 16), np.float32)
    mine = positions(world.rank, world.size, whole.shape[3])
    shares = [np.ascontiguousarray(x[:, :, mine]) for x in whole]
    result = ring_attention(world, *shares, True, al.attention, al.merge)
    error = np.abs(result - al.attention(*whole, causal=True)[:, :, mine]).max()
    print(f"rank {world.rank} is off by {error:.1e}")
