"""Seeded random serving calls, and the same calls spelt out as one dense call for each sequence."""

import numpy as np

import attnladder as al
from attnladder.reference.core.formats import F16, F32
from support.cases import normal, pick

LENGTHS = [
    (0, 5),
    (3, 0),
    (1, 1),
    (1, 33),
    (1, 300),
    (2, 64),
    (5, 70),
    (26, 26),
    (70, 200),
    (40, 9),
]


class ServingCase:
    """`arrays` and `options` are the call. `sequences` has each one's rows, and its dense call."""

    def __init__(self, seed, *, dtype=F32, dim=None, forms=("pages",), most_queries=70):
        """`forms` may have "pages", "lists", "scales" and "latent". Each is used half the time."""
        self.rng = rng = np.random.default_rng(seed)
        self.uses = {form for form in forms if rng.random() < 0.5}
        lengths = [pick(rng, LENGTHS) for _ in range(rng.integers(1, 5))]
        self.q_lens = [min(queries, most_queries) for queries, _ in lengths]
        self.k_lens = [keys for _, keys in lengths]
        self.heads, self.kv_heads = pick(rng, [(1, 1), (4, 2), (6, 1), (20, 1)][: 3 if dim else 4])
        self.layout, dim = pick(rng, ["thd", "thd", "bhsd", "bshd"]), dim or pick(rng, [32, 64, 96])
        self.options = {"layout": self.layout}

        qs = [normal(rng, (self.heads, count, dim), dtype) for count in self.q_lens]
        ks, vs = ([normal(rng, (self.kv_heads, n, dim), dtype) for n in self.k_lens] for _ in "kv")
        q, self.rows = self._lay_out(qs, "cu_seqlens_q", "q_len")
        if "pages" in self.uses:
            self._deal_pages()
        k, ks = self._cache("k", ks)
        if "latent" in self.uses and "scales" not in self.uses:
            v, vs = k[..., :16], [each[..., :16] for each in ks]
        else:
            v, vs = self._cache("v", vs)
        self.arrays = q, k, v
        dense = self._choose_masks()
        self.sequences = [
            ([x[None] for x in own], options)
            for *own, options in zip(qs, ks, vs, dense, strict=True)
        ]

    def _lay_out(self, sequences, offsets_name, lengths_name):
        """One array, with NaN in every row that is unused, and where each sequence is in it."""
        counts = [each.shape[1] for each in sequences]
        heads, _, dim = sequences[0].shape
        if self.layout == "thd":
            starts = np.cumsum([pick(self.rng, [0, 0, 2]), *counts])
            self.options[offsets_name] = starts.astype(np.int32)
            shape, places = (1, heads, starts[-1] + 3, dim), [(0, start) for start in starts[:-1]]
        else:
            self.options[lengths_name] = counts
            shape, places = (
                (len(counts), heads, max(counts), dim),
                [(b, 0) for b in range(len(counts))],
            )
        array = _poison(shape, sequences[0].dtype)
        rows = [
            (slice(batch, batch + 1), slice(None), slice(start, start + count))
            for (batch, start), count in zip(places, counts, strict=True)
        ]
        for index, sequence in zip(rows, sequences, strict=True):
            array[index] = sequence
        return _in_layout(array, self.layout), rows

    def _deal_pages(self):
        self.page_size = pick(self.rng, [1, 16, 48])
        each = -(-max(self.k_lens) // self.page_size)
        table = self.rng.permutation(each * len(self.k_lens)).reshape(len(self.k_lens), each)
        self.options |= {"page_table": table, "kv_len": self.k_lens}

    def _cache(self, name, sequences):
        """K or V as it is stored, and each sequence's real values."""
        if "scales" not in self.uses:
            return self._store(sequences), sequences
        how = pick(self.rng, ["mxfp8", "mxfp4", "nvfp4", "int8", "e4m3fn", "e2m1"])
        per = "tensor" if "fp" in how else "token"
        parts = [al.quantize(each[None], how, per=per) for each in sequences]
        scales = [descale[0] for _, descale in parts]
        if per == "token" and self.rng.random() < 0.3:  # narrow blocks, whose scales are f16
            scales = [each.repeat(8, axis=2).astype(F16) for each in scales]
        state = self.rng.bit_generator.state
        self.options[f"{name}_descale"] = self._store(scales)
        self.rng.bit_generator.state = state  # so that the two are laid out alike
        real = [
            stored[0].astype(float) * own.repeat(stored.shape[3] // own.shape[2], axis=2)
            for (stored, _), own in zip(parts, scales, strict=True)
        ]
        return self._store([stored[0] for stored, _ in parts]), real

    def _store(self, sequences):
        if "pages" not in self.uses:
            saved, self.rng = self.rng, np.random.default_rng(len(sequences))  # K and V start alike
            array, self.key_rows = self._lay_out(sequences, "cu_seqlens_k", "kv_len")
            self.rng = saved
            return array
        table = self.options["page_table"]
        shape = table.size + 1, self.kv_heads, self.page_size, sequences[0].shape[2]
        pool = _poison(shape, sequences[0].dtype)
        for pages, sequence in zip(table, sequences, strict=True):
            entries, slots = np.divmod(np.arange(sequence.shape[1]), self.page_size)
            pool[pages[entries], :, slots] = sequence.swapaxes(0, 1)
        return pool if self.layout == "bhsd" else pool.swapaxes(1, 2)

    def _choose_masks(self):
        """Add options to the call, and return each sequence's own, with only a mask and a bias."""
        rng, batch, queries, keys = self.rng, len(self.q_lens), max(self.q_lens), max(self.k_lens)
        if "pages" in self.uses:
            keys = self.options["page_table"].shape[1] * self.page_size
        shape = batch, self.heads, queries, keys
        mask, bias, shared = np.ones(shape, bool), np.zeros(shape), {}
        past_len = self.options["past_len"] = pick(rng, ["end", "end", 0, 7])
        first = np.subtract(self.k_lens, self.q_lens) if past_len == "end" else [past_len] * batch
        ahead = np.arange(keys) - np.arange(queries)[:, None] - np.reshape(first, (-1, 1, 1, 1))
        if rng.random() < 0.6:
            self.options["causal"], mask = True, mask & (ahead <= 0)
        if rng.random() < 0.25:
            self.options["window"], mask = (40, 3), mask & (ahead >= -40) & (ahead <= 3)
        if rng.random() < 0.5:
            slopes = rng.random(pick(rng, [(self.heads,), (batch, self.heads)])) / 4
            self.options["alibi"], bias = slopes, bias - slopes[..., None, None] * abs(ahead)
        if rng.random() < 0.2:
            self.options["bias"] = normal(rng, shape[1:])
            bias = bias + self.options["bias"]
        if rng.random() < 0.2:
            self.options["mask"] = rng.random((batch, 1, *shape[2:])) < 0.8
            mask = mask & self.options["mask"]
        if rng.random() < 0.2:
            shared["sinks"] = normal(rng, (self.heads,))
        if "lists" in self.uses:
            mask = mask & self._choose_keys(shape)
        self.options |= shared
        return [
            {"mask": mask[b, :, :m, :n], "bias": bias[b, :, :m, :n], **shared}
            for b, (m, n) in enumerate(zip(self.q_lens, self.k_lens, strict=True))
        ]

    def _choose_keys(self, shape):
        batch, _, queries, keys = shape
        heads, count = pick(self.rng, [1, self.kv_heads]), pick(self.rng, [0, 3, 50, 280])
        order = self.rng.random((batch, heads, queries, keys + 2)).argsort(axis=3)[..., :count]
        self.options["key_indices"] = lists = np.maximum(order - 2, -1).astype(np.int32)
        chosen = (lists[..., None] == np.arange(keys)).any(3)
        return chosen.repeat(self.heads // heads, axis=1)

    def as_bhsd(self, array):
        return {"bhsd": array, "thd": array[None]}.get(self.layout, array).swapaxes(
            1, 1 if self.layout == "bhsd" else 2
        )

    def assert_is_right(self, rung):
        """By the oracle on each sequence's dense call, and by the oracle on the call itself."""
        out, lse = al.attention(*self.arrays, **self.options, return_lse=True, rung=rung)
        al.assert_attention_close(out, *self.arrays, lse=lse, **self.options)
        out, lse = self.as_bhsd(out), lse[None] if self.layout == "thd" else lse
        unused = np.ones(lse.shape, bool)
        for rows, (arrays, options) in zip(self.rows, self.sequences, strict=True):
            unused[rows] = False
            # The oracle allows for the rounding of real values only where it is given scales.
            expected = al.attention(*arrays, **options, return_lse=True, rung="exact")
            tolerance = 2e-4 if out.itemsize >= 4 else 2e-2
            for actual, wanted in zip((out, lse), expected, strict=True):
                np.testing.assert_allclose(actual[rows].astype(float), wanted, tolerance, tolerance)
        assert not out[unused].any()
        assert (lse[unused] == -np.inf).all()

    def assert_gradients_are_right(self, rung):
        out, lse = al.attention(*self.arrays, **self.options, return_lse=True)
        grad_out = normal(self.rng, out.shape, out.dtype)
        wrt = "q", "k", "v", *(name for name in ("bias", "sinks") if name in self.options)
        given = self.options | {"wrt": wrt}
        found = al.attention_backward(grad_out, *self.arrays, out, lse, **given, rung=rung)
        al.assert_gradients_close(found, grad_out, *self.arrays, **given)

        grad_out, *found = map(self.as_bhsd, (grad_out, *found[:3]))
        expected = [np.zeros(each.shape) for each in found]
        for rows, keys, (arrays, options) in zip(
            self.rows, self.key_rows, self.sequences, strict=True
        ):
            options = options | {"rung": "exact"}
            forward = al.attention(*arrays, **options, return_lse=True)
            own = al.attention_backward(grad_out[rows], *arrays, *forward, **options)
            expected[0][rows], expected[1][keys], expected[2][keys] = own
        tolerance = 5e-4 if out.itemsize >= 4 else 3e-2
        for actual, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(actual.astype(float), wanted, tolerance, tolerance)


def _poison(shape, dtype):
    """NaN, or in a format that has none, a value that is large."""
    has_nan = dtype.name not in ("int8", "float4_e2m1fn")
    return np.full(shape, np.nan if has_nan else 6, F32).astype(dtype)


def _in_layout(array, layout):
    swapped = np.ascontiguousarray(array.swapaxes(1, 2))
    return {"bhsd": array, "bshd": swapped, "thd": swapped[0]}[layout]
