# A `Problem` as C values, which a compiled rung can read without the GIL.

from libc.stdint cimport int64_t
from libcpp.vector cimport vector


cdef extern from "../format_codes.h":
    cdef enum Format:  # only those that Cython treats apart from the rest
        F32, F64, BF16


cdef struct Tensor:
    char* data  # NULL for an option that was not given
    Py_ssize_t stride[4]  # in bytes; any of them may be negative or zero
    Py_ssize_t itemsize
    Format format


cdef struct Band:  # one sequence's lengths and offsets, as reference/core/band.py has them
    Py_ssize_t kv_len, lowest, highest  # i sees j when j < kv_len and lowest <= j - i <= highest
    Py_ssize_t q_len
    Py_ssize_t q_start, kv_start  # the rows of its first query and of its first key
    Py_ssize_t past_len  # for ALiBi


cdef struct Span:  # the keys start, ..., stop - 1
    Py_ssize_t start, stop


cdef struct Keys:  # those that one query may see: see `key_at`
    Span steps
    const int64_t* chosen  # its list in key_indices, or NULL


cdef class Call:
    cdef object problem, result  # these own the memory that the tensors point into
    cdef Py_ssize_t batch, heads, queries, dim, v_dim, page_size
    cdef Py_ssize_t heads_per_k, heads_per_v  # how many query heads share a head of K, and of V
    cdef Tensor q, k, v, mask, bias, sinks, q_descale, k_descale, v_descale, page_table
    cdef Tensor alibi, key_indices, k_scales, v_scales
    cdef Py_ssize_t list_length  # of each query's key_indices
    cdef Py_ssize_t k_block, v_block  # the channels that one of the scales covers
    cdef Tensor out, lse, row_max
    cdef vector[Band] bands
    cdef double scale
    cdef float softcap

    cdef object finished(self)
    cdef float score_scale(self, Py_ssize_t batch, Py_ssize_t head) noexcept nogil
    cdef double value_scale(self, Py_ssize_t batch, Py_ssize_t head) noexcept nogil
    cdef float sink(self, Py_ssize_t head) noexcept nogil
    cdef float slope(self, Py_ssize_t batch, Py_ssize_t head) noexcept nogil
    cdef Keys keys_of(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t query) noexcept nogil
    cdef void load_key(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t key,
                       float* row) noexcept nogil
    cdef void load_value(self, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t key,
                         float* row) noexcept nogil
    cdef float logit(self, float score, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t query,
                     Py_ssize_t key) noexcept nogil


cdef int describe(Tensor* tensor, array) except -1
cdef void load_row(const Tensor* tensor, const char* source, Py_ssize_t count,
                   float* row) noexcept nogil
cdef void apply_scales(const Tensor* scales, const char* source, Py_ssize_t block, Py_ssize_t dim,
                       float* row) noexcept nogil


cdef inline Py_ssize_t key_at(const int64_t* chosen, Py_ssize_t step) noexcept nogil:
    """A kernel walks a span of steps. A step is a key, or else a place in a list of keys."""
    return chosen[step] if chosen else step


cdef inline char* address(const Tensor* tensor, Py_ssize_t batch, Py_ssize_t head,
                          Py_ssize_t row) noexcept nogil:
    return tensor.data + batch * tensor.stride[0] + head * tensor.stride[1] + row * tensor.stride[2]


cdef inline char* query_row(Call call, const Tensor* tensor, Py_ssize_t batch, Py_ssize_t head,
                            Py_ssize_t query) noexcept nogil:
    """A query's row of Q or of a result."""
    return address(tensor, batch, head, call.bands[batch].q_start + query)


cdef inline Span keys_for(Band band, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """The keys that at least one of the queries first, ..., last sees."""
    cdef Span keys
    # Even an empty span stays within the valid keys, because a loop over tiles may end there.
    keys.start = min(max(0, first + band.lowest), band.kv_len)
    keys.stop = max(keys.start, min(band.kv_len, last + band.highest + 1))
    return keys


cdef inline Span overlap(Span one, Span other) noexcept nogil:
    cdef Span keys
    keys.start = max(one.start, other.start)
    keys.stop = max(keys.start, min(one.stop, other.stop))
    return keys
