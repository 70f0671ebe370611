from attnladder.optimized.cpu.call cimport Call, Span, Tensor


cdef struct Query:  # one query of one head
    Py_ssize_t batch, head, query


cdef struct Softmax:  # a row's probs are exp((logit - shift) - log_sum)
    float shift, log_sum


cdef class Gradients:
    cdef object problem, arrays
    cdef Tensor out, lse, grad_out, grad_lse  # what is given
    cdef Tensor q, k, v, bias, sinks  # the gradients; `data` is NULL for one that is not wanted
    cdef float large_lse, lse_tolerance

    cdef dict finished(self)
    cdef float given(self, Call call, const Tensor* statistic, Query row) noexcept nogil
    cdef bint is_empty(self, Call call, Query row, float lse) noexcept nogil
    cdef bint is_large(self, float lse) noexcept nogil
    cdef Softmax softmax(self, float lse, float row_max, float row_sum) noexcept nogil
    cdef void add_to_bias(self, Query row, Span keys, const float* grad_logits) noexcept nogil
    cdef void store_sink(self, Call call, Query row, Softmax softmax, float delta) noexcept nogil
