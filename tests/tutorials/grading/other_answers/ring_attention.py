"""The zigzag, sent the other way round the ring, with K and V in separate messages."""

import numpy as np
from mpi4py import MPI


def positions(rank, ranks, tokens):
    chunks = np.arange(tokens).reshape(2 * ranks, -1)
    return [*chunks[rank].tolist(), *chunks[-1 - rank].tolist()]


def ring_attention(comm, q, k, v, causal, attention, merge):
    me, n, half = comm.Get_rank(), comm.Get_size(), q.shape[2] // 2
    out = lse = None
    for owner in np.roll(np.arange(n), -me):
        is_last = (owner + 1) % n == me
        following, pending = (np.empty_like(k), np.empty_like(v)), []
        for tag in () if is_last else (0, 1):
            pending += [
                comm.Isend([(k, v)[tag], MPI.FLOAT], dest=(me - 1) % n, tag=tag),
                comm.Irecv([following[tag], MPI.FLOAT], source=(me + 1) % n, tag=tag),
            ]
        if owner == me:
            out, lse = attention(q, k, v, causal=causal, return_lse=True)
        else:
            rows = np.s_[:, :, half if causal and owner > me else 0 :]
            keys = np.s_[:, :, : half if causal and owner < me else None]
            new = attention(q[rows], k[keys], v[keys], return_lse=True)
            out[rows], lse[rows] = merge([(out[rows], lse[rows]), new])
        MPI.Request.Waitall(pending)
        k, v = following
    return out


def ring_seconds(tokens, ranks, dim, flops_per_second, bytes_per_second, latency):
    n = tokens // ranks
    work, wire = 2 * dim * n * n / flops_per_second, latency + 8 * n * dim / bytes_per_second
    return np.float32(ranks * work + (ranks - 1) * max(wire - work, 0))
