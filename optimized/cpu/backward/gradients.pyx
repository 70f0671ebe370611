"""What the compiled backward passes share: the arrays that a `BackwardProblem` adds to a `Call`.

reference/backward.py gives the reasons for what is done here to a row's lse.
"""

from libc.math cimport INFINITY, expf, fabsf, isinf, logf

from attnladder.optimized.cpu.call cimport address, describe, keys_for, load_row, query_row

import numpy as np

from attnladder.reference.backward import LARGE_LSE, LSE_ROUNDINGS
from attnladder.reference.core.formats import F32, F64, FORMATS


cdef class Gradients:
    """The forward's results, their gradients, and room for the wanted ones.

    `arrays` has any that the rung has made for itself. The rest start as zeros, in f32.
    """

    def __init__(self, problem, **arrays):
        self.problem, self.arrays = problem, arrays
        for name in problem.wrt:
            if name not in arrays:
                self.arrays[name] = problem.new_gradient(name, F32, np.zeros)
        self.large_lse, self.lse_tolerance = LARGE_LSE, LSE_ROUNDINGS * FORMATS[F32].roundoff
        rows = problem.batch, problem.heads, problem.queries
        # Every row adds to a sink, and every tile to a bias that is broadcast along the keys.
        # So that threads need not take turns at those, each row has a place of its own for now.
        if "sinks" in self.arrays:
            self.arrays["sinks"] = np.zeros(problem.lse.shape, F32)
        if "bias" in self.arrays:
            if self.arrays["bias"].shape[3] == 1:
                self.arrays["bias"] = np.zeros((*rows, 1), F32)
            describe(&self.bias, np.broadcast_to(self.arrays["bias"], (*rows, problem.keys)))

        describe(&self.out, problem.out)
        describe(&self.lse, problem.lse)
        describe(&self.grad_out, problem.grad_out)
        describe(&self.grad_lse, problem.grad_lse)
        describe(&self.q, self.arrays.get("q"))
        describe(&self.k, self.arrays.get("k"))
        describe(&self.v, self.arrays.get("v"))
        describe(&self.sinks, self.arrays.get("sinks"))

    cdef dict finished(self):
        """The gradients, each in its operand's shape and dtype."""
        arrays, shapes = self.arrays, self.problem.gradient_shapes
        with np.errstate(all="ignore"):  # NaN and overflow belong in the result, not in warnings
            if "sinks" in arrays:
                arrays["sinks"] = arrays["sinks"].sum((0, 2), F64)
            if "bias" in arrays and arrays["bias"].shape != shapes["bias"]:
                broadcast = [axis for axis, size in enumerate(shapes["bias"]) if size == 1]
                arrays["bias"] = arrays["bias"].sum(tuple(broadcast), F64, keepdims=True)
        return self.problem.in_own_dtypes(arrays)

    cdef float given(self, Call call, const Tensor* statistic, Query row) noexcept nogil:
        """A row's `lse` or `grad_lse`, which is 0 if there is none."""
        cdef float value = 0
        if statistic.data:
            load_row(statistic, query_row(call, statistic, row.batch, row.head, row.query), 1,
                     &value)
        return value

    cdef bint is_empty(self, Call call, Query row, float lse) noexcept nogil:
        """Whether a row sees no key. Then its q and its grad_out may hold anything, even NaN."""
        if lse != call.sink(row.head):
            return False
        cdef Span keys = keys_for(call.bands[row.batch], row.query, row.query)
        cdef Py_ssize_t key
        if lse > -INFINITY:  # it may be that the sink only drowns the keys out
            for key in range(keys.start, keys.stop):
                if call.logit(0, row.batch, row.head, row.query, key) != -INFINITY:
                    return False
        return True

    cdef bint is_large(self, float lse) noexcept nogil:
        """Whether the row's max and sum must be found again, for `softmax`."""
        return fabsf(lse) >= self.large_lse and not isinf(lse)

    cdef Softmax softmax(self, float lse, float row_max, float row_sum) noexcept nogil:
        """The row's own max and sum if its lse is large and they account for it, or else lse."""
        if self.is_large(lse):
            if (lse - row_max) - logf(row_sum) <= self.lse_tolerance * fabsf(lse):
                return Softmax(row_max, logf(row_sum))
        return Softmax(lse, 0)

    cdef void add_to_bias(self, Query row, Span keys, const float* grad_logits) noexcept nogil:
        cdef float* bias = <float*>address(&self.bias, row.batch, row.head, row.query)
        cdef Py_ssize_t j
        cdef double total = 0
        if self.bias.stride[3]:
            for j in range(keys.stop - keys.start):
                bias[keys.start + j] += grad_logits[j]
        else:
            for j in range(keys.stop - keys.start):
                total += grad_logits[j]
            bias[0] += total

    cdef void store_sink(self, Call call, Query row, Softmax softmax, float delta) noexcept nogil:
        """A sink is a key whose value, and so whose grad_probs, is 0."""
        if not self.sinks.data or call.sink(row.head) == -INFINITY:
            return
        cdef float prob = expf((call.sink(row.head) - softmax.shift) - softmax.log_sum)
        (<float*>query_row(call, &self.sinks, row.batch, row.head, row.query))[0] = -prob * delta
