"""What the compiled rungs share: a `Problem` as C values, and the helper that widens a row."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabsf, isinf, tanhf
from libc.stdint cimport int64_t, uint8_t, uint16_t

import numpy as np

from attnladder.optimized.format_codes import FORMAT_CODES
from attnladder.reference.core import formats
from attnladder.reference.core.errors import ArgumentTypeError

cdef dict CODE_OF = FORMAT_CODES | {np.dtype(np.int64): F64}  # a page table is never widened

# A narrow format has few enough values to list: VALUES[format][bits] is the number they stand for.
cdef vector[vector[float]] VALUES = vector[vector[float]](len(CODE_OF))
for dtype in [dtype for dtype in CODE_OF if dtype.itemsize <= 2]:
    every_pattern = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):  # some patterns are signalling NaNs
        VALUES[CODE_OF[dtype]] = every_pattern.view(dtype).astype(np.float32).tolist()


cdef void load_row(const Tensor* tensor, const char* source, Py_ssize_t count,
                   float* row) noexcept nogil:
    """Widen `count` elements along the last axis to f32, whatever their format and stride."""
    cdef Py_ssize_t i, stride = tensor.stride[3]
    if tensor.format == F32:
        for i in range(count):
            row[i] = (<const float*>(source + i * stride))[0]
    elif tensor.format == F64:
        for i in range(count):
            row[i] = saturated((<const double*>(source + i * stride))[0])
    elif tensor.itemsize == 2:
        for i in range(count):
            row[i] = VALUES[<int>tensor.format][(<const uint16_t*>(source + i * stride))[0]]
    else:
        for i in range(count):
            row[i] = VALUES[<int>tensor.format][<uint8_t>source[i * stride]]


cdef void apply_scales(const Tensor* scales, const char* source, Py_ssize_t block, Py_ssize_t dim,
                       float* row) noexcept nogil:
    """Multiply a widened row of K or V by its block scales, which start at `source`."""
    cdef Py_ssize_t first = 0, i
    cdef float scale
    while first < dim:
        load_row(scales, source, 1, &scale)
        for i in range(first, first + block):
            row[i] *= scale
        first, source = first + block, source + scales.stride[3]


cdef inline float saturated(double value) noexcept nogil:
    """A finite number stays finite: a bias of -inf hides its key, and one of -1e300 does not."""
    if abs(value) > FLT_MAX and not isinf(value):
        return FLT_MAX if value > 0 else -FLT_MAX
    return <float>value


cdef int describe(Tensor* tensor, array) except -1:
    if array is None:
        return 0
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)  # not its format: bf16 and FP8 have none
    tensor.data, tensor.itemsize = <char*>buffer.buf, buffer.itemsize
    for axis in range(buffer.ndim):
        tensor.stride[axis] = buffer.strides[axis]
    if buffer.ndim and buffer.shape[0] == 1:  # packed sequences all lie in their one batch
        tensor.stride[0] = 0
    PyBuffer_Release(&buffer)
    tensor.format = CODE_OF[array.dtype]
    return 0


cdef inline double descale(const Tensor* factors, Py_ssize_t batch, Py_ssize_t head) noexcept nogil:
    return (<double*>address(factors, batch, head, 0))[0] if factors.data else 1


cdef inline char* cached_row(Call call, const Tensor* cache, Py_ssize_t batch, Py_ssize_t head,
                             Py_ssize_t key) noexcept nogil:
    if not call.page_table.data:
        return address(cache, batch, head, call.bands[batch].kv_start + key)
    cdef int64_t page = (<int64_t*>address(&call.page_table, batch, key // call.page_size, 0))[0]
    return address(cache, page, head, key % call.page_size)


cdef inline void load_cached(Call call, const Tensor* cache, const Tensor* scales, Py_ssize_t block,
                             Py_ssize_t dim, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t key,
                             float* row) noexcept nogil:
    load_row(cache, cached_row(call, cache, batch, head, key), dim, row)
    if scales.data:
        apply_scales(scales, cached_row(call, scales, batch, head, key), block, dim, row)


cdef extern from "<algorithm>" namespace "std" nogil:
    const int64_t* lower_bound(const int64_t* first, const int64_t* last, int64_t value)


cdef class Call:
    """One problem, and room for its result with `out` in `out_dtype`, unless that is None."""

    def __init__(self, problem, out_dtype=formats.F32, result=None):
        if problem.needs_float64:
            raise ArgumentTypeError("the compiled rungs work in f32; use the rung 'online' for f64")
        self.problem = problem
        self.batch, self.heads, self.queries = problem.batch, problem.heads, problem.queries
        self.dim, self.v_dim = problem.dim, problem.v_dim
        self.scale = problem.scale
        # Beyond these limits a cap changes nothing more, and its reciprocal would leave f32.
        self.softcap = problem.softcap and min(max(<double>problem.softcap, 1e-30), 1e30)
        _, k_heads, self.page_size, _ = problem.k.shape
        self.heads_per_k = problem.heads // (k_heads or 1)
        self.heads_per_v = problem.heads // (problem.v.shape[1] or 1)
        self.bands.reserve(self.batch)
        for band in problem.bands:
            self.bands.push_back(Band(band[0], band[1], band[2], band[3], band[4], band[5], band[6]))

        describe(&self.q, problem.q)
        describe(&self.k, problem.k)
        describe(&self.v, problem.v)
        describe(&self.mask, problem.mask)
        describe(&self.bias, problem.bias)
        describe(&self.sinks, problem.sinks)
        describe(&self.q_descale, problem.q_descale)
        describe(&self.k_descale, problem.k_descale)
        describe(&self.v_descale, problem.v_descale)
        describe(&self.page_table, problem.page_table)
        describe(&self.alibi, problem.alibi)
        describe(&self.key_indices, problem.key_indices)
        describe(&self.k_scales, problem.k_scales)
        describe(&self.v_scales, problem.v_scales)
        if self.key_indices.data:
            self.list_length = problem.key_indices.shape[3]
        if self.k_scales.data:
            self.k_block = self.dim // problem.k_scales.shape[3]
        if self.v_scales.data:
            self.v_block = self.v_dim // problem.v_scales.shape[3]
        if out_dtype is not None:
            out, lse, row_max = self.result = result or problem.empty_result(out_dtype)
            describe(&self.out, out)
            describe(&self.lse, lse)
            describe(&self.row_max, row_max)

    cdef object finished(self):
        """The result, with `out` rounded to the problem's dtype if it is not yet."""
        out, dtype = self.result.out, self.problem.out_dtype
        if out.dtype is dtype:
            return self.result
        with np.errstate(all="ignore"):  # overflow belongs in the result, not in a warning
            return self.result._replace(out=formats.store_as(out, dtype))

    cdef float score_scale(self, Py_ssize_t batch, Py_ssize_t head) noexcept nogil:
        cdef double k_descale = descale(&self.k_descale, batch, head // self.heads_per_k)
        return <float>(self.scale * descale(&self.q_descale, batch, head) * k_descale)

    cdef double value_scale(self, Py_ssize_t batch, Py_ssize_t head) noexcept nogil:
        return descale(&self.v_descale, batch, head // self.heads_per_v)

    cdef float sink(self, Py_ssize_t head) noexcept nogil:
        if not self.sinks.data:
            return -INFINITY
        return saturated((<double*>address(&self.sinks, head, 0, 0))[0])

    cdef float slope(self, Py_ssize_t batch, Py_ssize_t head) noexcept nogil:
        return saturated((<double*>address(&self.alibi, batch, head, 0))[0]) if self.alibi.data else 0

    cdef Keys keys_of(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t query) noexcept nogil:
        """The keys in a query's band, or if it has a list, the part of that which is in the band."""
        cdef Span seen = keys_for(self.bands[batch], query, query)
        if not self.key_indices.data:
            return Keys(seen, NULL)
        cdef const int64_t* chosen = <const int64_t*>address(
            &self.key_indices, batch, head // self.heads_per_k, query)
        cdef const int64_t* end = chosen + self.list_length  # the list is sorted
        return Keys(Span(lower_bound(chosen, end, seen.start) - chosen,
                         lower_bound(chosen, end, seen.stop) - chosen), chosen)

    cdef void load_key(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t key,
                       float* row) noexcept nogil:
        load_cached(self, &self.k, &self.k_scales, self.k_block, self.dim, batch,
                    head // self.heads_per_k, key, row)

    cdef void load_value(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t key,
                         float* row) noexcept nogil:
        load_cached(self, &self.v, &self.v_scales, self.v_block, self.v_dim, batch,
                    head // self.heads_per_v, key, row)

    cdef float logit(self, float score, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t query,
                     Py_ssize_t key) noexcept nogil:
        """The cap, then the biases, then the dense mask. A hidden key gives -inf."""
        cdef float bias = 0
        if self.softcap:
            score = self.softcap * tanhf(score / self.softcap)
        if self.bias.data:
            load_row(&self.bias,
                     address(&self.bias, batch, head, query) + key * self.bias.stride[3], 1, &bias)
        if self.mask.data:
            if not address(&self.mask, batch, head, query)[key * self.mask.stride[3]]:
                return -INFINITY
        if bias == -INFINITY:
            return -INFINITY
        score += bias
        if self.alibi.data:
            score -= self.slope(batch, head) * fabsf(key - query - self.bands[batch].past_len)
        return score
