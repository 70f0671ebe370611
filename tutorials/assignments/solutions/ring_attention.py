"""Attention across processes. The handout is ring_attention.md.

To try it: mpiexec -n 4 python ring_attention.py
"""

import numpy as np


def positions(rank: int, ranks: int, tokens: int) -> np.ndarray:
    """The positions of the tokens that a rank holds, in the order in which it holds them."""
    # solution begins
    return np.arange(rank, tokens, ranks)  # dealt out like cards
    # solution ends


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
    # solution begins
    rank, ranks = comm.rank, comm.size
    held = np.stack([k, v])
    arriving, so_far = np.empty_like(held), None
    for step in range(ranks):
        requests = []
        if step < ranks - 1:
            requests.append(comm.Irecv(arriving, (rank - 1) % ranks))
            requests.append(comm.Isend(held, (rank + 1) % ranks))
        owner = (rank - step) % ranks
        # Key j of a later rank stands after query j of this one, so the diagonal is hidden too.
        options = {"causal": True, "past_len": -1 if owner > rank else 0} if causal else {}
        part = attention(q, *held, **options, return_lse=True)
        so_far = part if so_far is None else merge([so_far, part])
        for request in requests:
            request.Wait()
        held, arriving = arriving, held
    return so_far[0]
    # solution ends


def ring_seconds(tokens, ranks, dim, flops_per_second, bytes_per_second, latency) -> float:
    """The modelled time of a balanced causal ring, for one head in float32."""
    # solution begins
    block = tokens / ranks
    computing = 4 * dim * (block * block / 2) / flops_per_second
    sending = latency + 2 * block * dim * 4 / bytes_per_second
    return (ranks - 1) * max(computing, sending) + computing
    # solution ends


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
