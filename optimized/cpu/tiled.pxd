cdef void multiply(const float* vector, const float* matrix, Py_ssize_t rows, Py_ssize_t columns,
                   Py_ssize_t stride, float* product) noexcept nogil
