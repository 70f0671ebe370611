"""A split-KV kernel in the style of Triton, and bugs planted by editing its source.

It shares no code with the library of mistakes, so it shows how the probes fare on other people's.
"""
# ruff: noqa: E501

import inspect

import ml_dtypes
import numpy as np

f32 = np.float32
LOG2E = 1.4426950408889634
BM, BN, SPLIT = 32, 128, 512
SCRATCH = {}


def gpu_style(
    q, k, v, causal=False, past_len=0, window=None, kv_len=None, mask=None, bias=None, scale=None,
    softcap=None, sinks=None, page_table=None, q_descale=None, k_descale=None, v_descale=None,
    return_lse=False,
):  # fmt: skip
    B, H, M, D = q.shape
    N = k.shape[2] * (1 if page_table is None else page_table.shape[1])
    out, lse = np.zeros((B, H, M, v.shape[3]), f32), np.zeros((B, H, M), f32)
    scale = D**-0.5 if scale is None else scale
    left, right = window or (None, None)
    p_scale = f32(256 if q.itemsize == 1 else 1)
    for b, h, m0 in ((b, h, m0) for b in range(B) for h in range(H) for m0 in range(0, M, BM)):
        kh, vh = h // (H // k.shape[1]), h // (H // v.shape[1])
        n_valid = N if kv_len is None else int(kv_len[b])
        i = np.arange(m0, min(m0 + BM, M))
        pos = i + np.broadcast_to(past_len, B)[b]
        Q = q[b, h, i].astype(f32)
        factor = scale * (1 if k_descale is None else q_descale[b, h] * k_descale[b, kh])
        lo = 0 if left is None else max(0, pos[0] - left)
        hi = min(n_valid, pos[-1] + 1) if causal else n_valid
        sink = -np.inf if sinks is None else sinks[h] * LOG2E
        parts = [(np.full(len(i), sink, f32), np.full(len(i), sink > -np.inf, f32), 0)]
        for s0 in range(0, hi, SPLIT):
            m, d, acc = np.full(len(i), -np.inf, f32), np.zeros(len(i), f32), f32(0)
            for n0 in range(max(s0, lo // BN * BN), min(s0 + SPLIT, hi), BN):
                j = np.arange(n0, min(n0 + BN, hi))
                page, slot = b, j
                if page_table is not None:
                    page, slot = page_table[b, j // k.shape[2]], j % k.shape[2]
                K, V = k[page, kh, slot].astype(f32), v[page, vh, slot].astype(f32)
                S = Q @ K.T * f32(factor)
                if softcap:
                    S = softcap * np.tanh(S / softcap)
                if bias is not None:
                    S = S + np.broadcast_to(bias, (B, H, M, N))[b, h][i][:, j].astype(f32)
                if causal and j[-1] > pos[0]:
                    S = np.where(j <= pos[:, None], S, -np.inf)
                if left is not None:
                    S = np.where(j >= pos[:, None] - left, S, -np.inf)
                if right is not None:
                    S = np.where(j <= pos[:, None] + right, S, -np.inf)
                if mask is not None:
                    S = np.where(np.broadcast_to(mask, (B, H, M, N))[b, h][i][:, j], S, -np.inf)
                S = S * LOG2E
                m_new = np.maximum(m, S.max(1))
                m_safe = np.where(m_new == -np.inf, 0, m_new)
                alpha, P = np.exp2(m - m_safe), np.exp2(S - m_safe[:, None])
                d = d * alpha + P.sum(1)
                P = (P * p_scale).astype(q.dtype).astype(f32) / p_scale
                acc, m = acc * alpha[:, None] + P @ V, m_new
            parts.append((m, d, acc))
        top = np.max([part[0] for part in parts], 0)
        top = np.where(top == -np.inf, 0, top)
        total = sum(d * np.exp2(m - top) for m, d, _ in parts)
        merged = sum(acc * np.exp2(m - top)[:, None] for m, _, acc in parts)
        out[b, h, i] = merged / np.where(total == 0, 1, total)[:, None]
        out[b, h, i] *= 1 if v_descale is None else v_descale[b, vh]
        lse[b, h, i] = (top + np.log2(total)) / LOG2E
    out = out.astype(np.float16 if q.itemsize == 1 else q.dtype)
    return (out, lse) if return_lse else out


_LOAD = "K, V = k[page, kh, slot].astype(f32), v[page, vh, slot].astype(f32)"
_THEN = "\n" + 16 * " "
_RETURN = "return (out, lse) if"

# name: (features, text, its replacement, the known mistake that it amounts to, if any)
MUTANTS = {
    "window start from the tile's last row": ("window", "pos[0] - left)", "pos[-1] - left)", None),
    "window start rounded up": ("window", "lo // BN * BN", "-(-lo // BN) * BN", None),
    "window exclusive": ("window", "j >= pos[:, None] - left", "j > pos[:, None] - left", "window_too_narrow"),
    "window wide on the right": ("window", "] + right,", "] + right + 1,", "window_too_wide"),
    "window of 0 is off": ("window", "if right is not None:", "if right:", None),
    "window lost under causal": ("window causal", "if left is not None:", "if left is not None and not causal:", None),  # tiles are still skipped
    "causal end from the first row": ("causal", "pos[-1] + 1)", "pos[0] + 1)", None),
    "causal end one short": ("causal", "pos[-1] + 1)", "pos[-1])", None),
    "diagonal tile test off by one": ("causal", "j[-1] > pos[0]", "j[-1] > pos[0] + 1", None),
    "causal off for one query": ("causal", "left, right =", "causal = causal and M > 1; left, right =", None),
    "past_len clamped at 0": ("causal", "np.broadcast_to(past_len, B)[b]", "max(past_len, 0)", None),
    "past_len of 0 means the end": ("causal", "np.broadcast_to(past_len, B)[b]", "(past_len or N - M)", "causal_bottom_right"),
    "past_len in 8 bits": ("causal", "np.broadcast_to(past_len, B)[b]", "(past_len % 256 if past_len > 0 else past_len)", None),
    "past_len of the last batch": ("causal batch_past_len", "(past_len, B)[b]", "(past_len, B)[-1]", None),
    "causal overrides kv_len": ("causal kv_len", "min(n_valid, pos[-1] + 1)", "min(N, pos[-1] + 1)", "kv_len_ignored"),
    "kv_len of 0 means all": ("kv_len", "int(kv_len[b])", "int(kv_len[b]) or N", "empty_row_sees_hidden_keys"),
    "kv_len at least 1": ("kv_len", "int(kv_len[b])", "max(int(kv_len[b]), 1)", None),
    "kv_len by head": ("kv_len", "int(kv_len[b])", "int(kv_len[h % B])", None),
    "key index in 16 bits": ("", "page, slot = b, j", "page, slot = b, j % 65536", None),
    "at most 16 splits": ("", "range(0, hi, SPLIT)", "range(0, hi, SPLIT)[:16]", None),
    "splits overlap by a key": ("", "min(s0 + SPLIT, hi), BN):" + _THEN + "j = np.arange(n0, min(n0 + BN, hi))", "min(s0 + SPLIT, hi), BN):" + _THEN + "j = np.arange(n0 - (n0 == s0 > 0), min(n0 + BN, hi))", None),
    "one key lost mid-way": ("", "S = S * LOG2E", "S = np.where(j == 777, -np.inf, S * LOG2E)", None),
    "one far key lost": ("", "S = S * LOG2E", "S = np.where(j == 3001, -np.inf, S * LOG2E)", None),
    "one pair of a tile lost": ("", "S = S * LOG2E", "S = np.where((j % BN == 90) & (i[:, None] % BM == 29), -np.inf, S * LOG2E)", None),
    "last key repeated as padding": ("", "j = np.arange(n0, min(n0 + BN, hi))", "j = np.arange(n0, min(n0 + BN, -(-hi // 4) * 4)).clip(max=hi - 1)", None),
    "V lags a tile in long rows": ("", _LOAD, _LOAD + _THEN + "V = v[b, vh, j - BN].astype(f32) if n0 == 1920 else V", None),
    "two channels of V swapped": ("", _LOAD, _LOAD + _THEN + "V[:, 100:102] = V[:, 100:102][:, ::-1]", None),
    "head size capped at 128": ("", "S = Q @ K.T", "S = Q[:, :128] @ K[:, :128].T", None),
    "scale fixed for D of 64": ("", "scale = D**-0.5 if", "scale = 0.125 if", None),
    "log2(e) to three digits": ("", "S = S * LOG2E", "S = S * 1.44", "scale_inexact"),
    "scores clamped at 50": ("", "S = S * LOG2E", "S = S.clip(max=50) * LOG2E", None),
    "small weights skipped": ("", "d = d * alpha + P.sum(1)", "P[P < 1e-4] = 0; d = d * alpha + P.sum(1)", None),
    "exp's argument clamped": ("causal", "np.exp2(S - m_safe[:, None])", "np.exp2((S - m_safe[:, None]).clip(min=-20))", None),
    "small rises not rescaled": ("", "d = d * alpha + P.sum(1)", "alpha[alpha > 0.9] = 1; d = d * alpha + P.sum(1)", None),
    "rescale after the add": ("", "acc * alpha[:, None] + P @ V", "(acc + P @ V) * np.where(m == -np.inf, 1, alpha)[:, None]", None),
    "max of half the lanes": ("", "S.max(1))", "S[:, ::2].max(1))", None),
    "max of magnitudes": ("", "S.max(1))", "abs(S).max(1))", None),
    "max kept in f16": ("", "parts.append((m, d, acc))", "parts.append((m.astype(np.float16).astype(f32), d, acc))", None),
    "sum kept in f16": ("", "d = d * alpha + P.sum(1)", "d = (d * alpha + P.sum(1)).astype(np.float16).astype(f32)", None),
    "merge in base e": ("", "np.exp2(m - top) for m, d, _ in parts)\n        merged = sum(acc * np.exp2(", "np.exp(m - top) for m, d, _ in parts)\n        merged = sum(acc * np.exp(", None),
    "merge against the first split": ("", "[part[0] for part in parts]", "[part[0] for part in parts[:2]]", None),
    "no guard for an empty tile": ("mask", "np.where(m_new == -np.inf, 0, m_new)", "m_new", None),
    "empty rows divide by zero": ("mask", "np.where(total == 0, 1, total)", "total", "empty_row_is_nan"),
    "tile skipped by its first row": ("mask", "S = S * LOG2E", "S = S * LOG2E - (np.inf if (S[0] == -np.inf).all() else 0)", None),
    "mask transposed when square": ("mask", "left, right =", "mask = mask.swapaxes(2, 3) if mask is not None and M == N else mask; left, right =", None),
    "mask by KV head": ("mask gqa", "(mask, (B, H, M, N))[b, h]", "(mask, (B, H, M, N))[b, kh]", None),
    "mask rows local to the tile": ("mask", "(mask, (B, H, M, N))[b, h][i]", "(mask, (B, H, M, N))[b, h][i - m0]", None),
    "mask lost beside a bias": ("mask bias", "if mask is not None:", "if mask is not None and bias is None:", "mask_ignored"),
    "bias columns local to the split": ("bias", "[i][:, j].astype(f32)", "[i][:, j - s0].astype(f32)", None),
    "bias clamped at -1e4": ("bias", "[i][:, j].astype(f32)", "[i][:, j].astype(f32).clip(min=-1e4)", None),
    "softcap lacks its product": ("softcap", "softcap * np.tanh(S / softcap)", "np.tanh(S / softcap)", None),
    "tanh overflows": ("softcap", "np.tanh(S / softcap)", "((np.exp(2 * S / softcap) - 1) / (np.exp(2 * S / softcap) + 1))", None),
    "sink in natural units": ("sinks", "sinks[h] * LOG2E", "sinks[h]", "sinks_without_log2e"),
    "sink left out of the max": ("sinks lse", "[part[0] for part in parts]", "[part[0] for part in parts[-1:] + parts[1:]]", None),
    "sink in every split": ("sinks", "parts.append((m, d, acc))", "parts += [(m, d, acc)] + parts[:1] * (s0 > 0)", "sink_per_split"),
    "tiled heads": ("gqa", "kh, vh = h // (H // k.shape[1]), h // (H // v.shape[1])", "kh = vh = h % k.shape[1]", "heads_modulo"),
    "group size by a shift": ("gqa", "kh, vh = h // (H // k.shape[1]), h // (H // v.shape[1])", "kh = vh = h >> (H // k.shape[1] - 1).bit_length()", None),
    "page number in 8 bits": ("paged", "page_table[b, j // k.shape[2]],", "page_table[b, j // k.shape[2]] % 256,", None),
    "one page a tile": ("paged", "page_table[b, j // k.shape[2]],", "page_table[b, n0 // k.shape[2]],", None),
    "slot by a bit mask": ("paged", "j % k.shape[2]", "j & k.shape[2] - 1", None),
    "descale by the wrong head": ("descale gqa", "v_descale[b, vh]", "v_descale[b, h % v.shape[1]]", None),
    "lse left in base 2": ("lse", "np.log2(total)) / LOG2E", "np.log2(total))", "lse_base2"),
    "lse through f16": ("lse", _RETURN, "lse = lse.astype(np.float16).astype(f32); " + _RETURN, "lse_narrowed"),
    "accumulator in f16": ("", "acc * alpha[:, None] + P @ V, m_new", "(acc * alpha[:, None] + P @ V).astype(np.float16).astype(f32), m_new", "narrow_accumulator"),
    "scores in f16": ("", "S = Q @ K.T * f32(factor)", "S = (Q @ K.T * f32(factor)).astype(np.float16).astype(f32)", "narrow_logits"),
    "low bits of P cleared": ("", "P = (P * p_scale)", "P = ((P * p_scale).view(np.int32) & -(1 << 23 - ml_dtypes.finfo(q.dtype).nmant)).view(f32)", "truncation"),
    "max from zero": ("", "m, d, acc = np.full(len(i), -np.inf, f32)", "m, d, acc = np.full(len(i), 0, f32)", "max_starts_at_zero"),
    "no max": ("", "m_new = np.maximum(m, S.max(1))", "m_new = np.zeros(len(i), f32)", "no_max"),
    "no rescale": ("", "acc * alpha[:, None] + P @ V", "acc + P @ V", "accumulator_not_rescaled"),
    "masked with -1e4": ("causal", "j <= pos[:, None], S, -np.inf", "j <= pos[:, None], S, -1e4", "finite_mask_value"),
    "whole tiles only": ("", "if causal else n_valid", "if causal else n_valid // BN * BN", "ragged_tile_dropped"),
    "padding in the sum": ("", "d = d * alpha + P.sum(1)", "d = d * alpha + P.sum(1) + (BN - len(j) and (BN - len(j)) * np.exp2(-m_safe))", "padding_in_denominator"),
    "two rows of V swapped": ("", _LOAD, _LOAD + _THEN + "V = V[np.r_[:5, 9, 6:9, 5, 10:len(V)]] if len(V) > 9 else V", None),
    "output clamped": ("", _RETURN, "out = out.clip(-1000, 1000); " + _RETURN, None),
    "K cached by shape": ("", "B, H, M, D = q.shape", "B, H, M, D = q.shape; k = SCRATCH.setdefault(k.shape, k.copy())", "stale_state"),
    "mask cached by shape": ("causal", "left, right =", "past_len = SCRATCH.setdefault((M, N), past_len) if causal else 0; left, right =", "stale_state"),
    "padding of V zeroed in place": ("kv_len", "Q = q[b", "v[b, :, n_valid:] = 0; Q = q[b", "modifies_input"),
}  # fmt: skip


def mutant(name):
    _, text, replacement, _ = MUTANTS[name]
    source = inspect.getsource(gpu_style)
    assert source.count(text) == 1, text
    names = {**globals(), "ml_dtypes": ml_dtypes, "SCRATCH": {}}
    exec(source.replace(text, replacement), names)
    return names["gpu_style"]
