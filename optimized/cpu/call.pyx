"""What the compiled rungs share: a `Problem` as C values, and the helper that widens a row."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, isinf, tanhf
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


cdef class Call:
    """One problem, and room for its result with `out` in `out_dtype`, unless that is None."""

    def __init__(self, problem, out_dtype=formats.F32):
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
            self.bands.push_back(Band(band[0], band[1], band[2], band[3], band[4], band[5]))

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
        if out_dtype is not None:
            out, lse, row_max = self.result = problem.empty_result(out_dtype)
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

    cdef void load_key(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t key,
                       float* row) noexcept nogil:
        load_row(&self.k, cached_row(self, &self.k, batch, head // self.heads_per_k, key),
                 self.dim, row)

    cdef void load_value(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t key,
                         float* row) noexcept nogil:
        load_row(&self.v, cached_row(self, &self.v, batch, head // self.heads_per_v, key),
                 self.v_dim, row)

    cdef float logit(self, float score, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t query,
                     Py_ssize_t key) noexcept nogil:
        """The cap, then the bias, then the dense mask. A hidden key gives -inf."""
        cdef float bias = 0
        if self.softcap:
            score = self.softcap * tanhf(score / self.softcap)
        if self.bias.data:
            load_row(&self.bias,
                     address(&self.bias, batch, head, query) + key * self.bias.stride[3], 1, &bias)
        if self.mask.data:
            if not address(&self.mask, batch, head, query)[key * self.mask.stride[3]]:
                return -INFINITY
        return -INFINITY if bias == -INFINITY else score + bias
