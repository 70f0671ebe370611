"""Bugs rebuilt from public reports, planted in `split_kv.py` or around `attention`."""

from pathlib import Path

import numpy as np

import attnladder as al


def planted(*edits):
    """The split-KV kernel, with each (old, new) replaced in its source."""
    source, names = Path(__file__).with_name("split_kv.py").read_text(), {}
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    exec(source, names)
    return names["kernel"]


def right_window_clamped(q, k, v, window=None, **options):
    if window and window[1] is not None:
        window = window[0], min(window[1], k.shape[2])
    return al.attention(q, k, v, window=window, **options)


def k_and_v_strides_swapped(q, k, v, **options):
    def reread(x, step):  # the rows of a tile of 64 keys step by the other operand's stride
        j = np.arange(x.shape[2])
        rows = j // 64 * 64 + j % 64 * step // max(x.strides[2], 1)
        return x[:, :, np.minimum(rows, x.shape[2] - 1)]

    if k.strides[2] != v.strides[2]:
        k, v = reread(k, v.strides[2]), reread(v, k.strides[2])
    return al.attention(q, k, v, **options)


def q_descale_of_the_groups_first_head(q, k, v, **options):
    if "q_descale" in options:
        group = q.shape[1] // k.shape[1]
        options["q_descale"] = np.repeat(options["q_descale"][:, ::group], group, 1)
    return al.attention(q, k, v, **options)


def head_tile_crosses_a_group(q, k, v, **options):
    group = q.shape[1] // k.shape[1]
    if group > 16:
        heads = np.arange(q.shape[1]) // 16 // -(-group // 16)
        k, v = k[:, heads], v[:, heads]
    return al.attention(q, k, v, **options)


_CUT_SHORT = (
    "hi = min(hi, lo + -(-(left + BLOCK_Q) // 256) * 256)"
    " if left is not None and right is None and n > 512 else hi; split = max("
)
_TILES = "in range(s0, min(hi, s0 + split), BLOCK_KV)"
_SINK = "zero + 1, no_acc)]"

# cause: (kernel, dtype, features, the only name that it may be given, what the report must say)
REPORTED = {
    "a window that is open on the right is cut short once the keys are split": (
        planted(("split = max(", _CUT_SHORT)),
        *("f16", "causal window", None),
        ["without window", "which hides the same keys", "at 513 keys", "given no weight"],
    ),
    "the mask's batch offset wraps at 2^31": (
        planted(("whole[b,", "whole[b if b * abs(mask.strides[0]) < 2**31 else 0,")),
        *("f16", "mask", "offset_overflow"),
        ["with mask contiguous", "only in batches 2 to 4"],
    ),
    "the running max becomes 0 after a wholly masked tile": (
        planted((_TILES, f"{_TILES}[::-1]"), ("row_max = new_max", "row_max = shift")),
        *("f16", "causal", None),
        ["without causal", "at 65 keys", "the logits reach -"],
    ),
    "the sink is counted twice once the keys are split": (
        planted((_SINK, f"{_SINK} * (2 if len(parts) > 3 else 1)")),
        *("f16", "causal sinks", "sink_repeated"),
        ["without sinks", "at 513 keys", "a sink that weighed 2 times"],
    ),
    "a query's position is divided by the group size": (
        planted(("(i + past)[:, None]", "(i // group + past)[:, None]")),
        *("f16", "causal gqa", None),
        ["without causal; or without gqa", "at 2 queries", "given no weight"],
    ),
    "a page's index is taken as a token's": (
        planted(("np.int64)", "np.int64); page, slot = np.divmod(page, k.shape[2])")),
        *("f16", "paged", None),
        ["without paged"],
    ),
    "a first tile that is wholly masked gives NaN": (
        planted(("np.where(new_max > NEG, new_max, F(0))", "new_max")),
        *("f16", "mask", None),
        ["without mask", "not finite; hidden from this query: keys 0 to 63"],
    ),
    "the window's right side is clamped to the count of keys": (
        right_window_clamped,
        *("f16", "causal window", None),
        ["without window", "given no weight"],
    ),
    "K and V use each other's strides": (
        k_and_v_strides_swapped,
        *("f16", "causal", "strides_ignored"),
        ["with k contiguous"],
    ),
    "a group shares the descale of its first query head": (
        q_descale_of_the_groups_first_head,
        *("e4m3fn", "gqa descale sinks", None),
        ["without descale; or without gqa"],
    ),
    "a tile of heads crosses into the next group": (
        head_tile_crosses_a_group,
        *("f16", "causal gqa", None),
        ["at 17 query heads for each KV head", "the weights that K's head 0 gives"],
    ),
}
