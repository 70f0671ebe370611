"""The instruction sets that this processor runs, and the loops that measure its ceilings."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer

from attnladder.reference.core.errors import ArgumentError

cdef list names = []
while supported_kernels(len(names)):
    names.append(supported_kernels(len(names)).name.decode())

INSTRUCTION_SETS = tuple(names)  # the fastest first
# Those that are another one with kernels for bf16 added.
BF16_SETS = tuple([name for index, name in enumerate(names) if supported_kernels(index).bf16])
cdef const Kernels* FASTEST = supported_kernels(0)


cdef const Kernels* kernels_for(isa) except NULL:
    if isa is None:
        return FASTEST
    if isa not in names:
        raise ArgumentError(f"isa is {isa!r}; this processor and build run {', '.join(names)}")
    return supported_kernels(names.index(isa))


cdef const Bf16Kernels* bf16_kernels(const Kernels* kernels) noexcept:
    """Those that multiply bf16 without widening it, or NULL."""
    return kernels.bf16 if may_use(kernels.bf16) else NULL


def multiply_add(int64_t rounds, isa=None):
    """Keep one core's multiply-add units full, and return the count of FLOPs."""
    cdef const Kernels* kernels = kernels_for(isa)
    cdef double flops
    with nogil:
        flops = kernels.multiply_add(rounds)
    return flops


def read(values, isa=None):
    """Read contiguous f32 values as fast as one core can, and return their sum."""
    cdef const Kernels* kernels = kernels_for(isa)
    cdef Py_buffer buffer
    cdef float total
    PyObject_GetBuffer(values, &buffer, PyBUF_SIMPLE)
    with nogil:
        total = kernels.read(<const float*>buffer.buf, buffer.len // sizeof(float))
    PyBuffer_Release(&buffer)
    return total
