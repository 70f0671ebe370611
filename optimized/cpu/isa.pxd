# kernels/kernels.h, which says what each of these means.

from libc.stdint cimport int32_t, int64_t

from attnladder.optimized.cpu.call cimport Format


cdef extern from "kernels/kernels.h" nogil:
    enum:
        DECODE_WIDTH, MAX_WIDTH, MAX_BLOCK_KV, PREFETCH_KEYS, PREFETCH_WAVE, WHOLE_ROW

    bint decodes_blocks(Format)

    struct Panel:
        float scale[MAX_WIDTH]
        float slope[MAX_WIDTH]
        float row_max[MAX_WIDTH]
        float row_sum[MAX_WIDTH]
        float correction[MAX_WIDTH]
        int32_t diagonal[MAX_WIDTH]
        float* q
        float* acc
        int rows, width

    struct BackwardPanel:
        Panel q, grad_out
        float shift[MAX_WIDTH]
        float log_sum[MAX_WIDTH]
        float delta[MAX_WIDTH]
        float* q_rows
        float* grad_out_rows

    struct Tile:
        const char** rows
        const char** ahead
        int count
        Py_ssize_t dim, step
        Format format
        const char** scales
        int block_bits
        Py_ssize_t strip_step

    struct Products:
        void (*pack)(Panel*, const Tile* q, float* spare) nogil
        void (*scores)(const Panel*, const Tile* k, float* scores) nogil
        void (*add_bias)(const Panel*, const float* bias, int keys, float* scores) nogil
        void (*accumulate)(Panel*, const Tile* v, float* probs, float* spare) nogil
        const float* (*unpack)(const Panel*, Py_ssize_t v_dim, float* spare) nogil

    struct Bf16Kernels:
        Products products
        void (*arrange_k)(Tile*, float* copy) nogil
        bint (*arrange_v)(Tile*, float* copy) nogil

    struct Share:
        float* sums
        char* total
        int count
        Py_ssize_t dim, step

    struct BackwardSteps:
        void (*delta)(const Panel* grad_out, const float* out, Py_ssize_t v_dim, float*) nogil
        void (*softmax)(const BackwardPanel*, int keys, float* logits, float* grad_probs) nogil
        void (*cap)(const Panel*, float softcap, int keys, const float* capped, float* grad) nogil
        void (*by_rows)(const Panel*, const float* matrix, int keys, float* rows) nogil
        void (*add_to_keys)(const Panel*, const float* weights, const float* rows, const Share*,
                            int skipped, int keys) nogil
        void (*flush)(const Share*, float factor) nogil

    struct Kernels:
        const char* name
        int lanes, prefill_width
        Products prefill, decode
        BackwardSteps backward
        void (*widen)(const Tile*, float* rows) nogil
        void (*widen_strips)(Tile* v, float* copy) nogil
        void (*store_row)(const float* row, Py_ssize_t dim, float factor, Format, char* out) nogil
        bint (*load_bias)(const Tile* bias, const Tile* mask, int rows, int keys, float*) nogil
        void (*cap)(const Panel*, float softcap, int keys, float* scores) nogil
        void (*add_alibi)(const Panel*, int distance, int keys, float* scores) nogil
        void (*hide)(const Panel*, int lowest, int highest, int keys, float* scores) nogil
        void (*softmax)(Panel*, int keys, float* scores) nogil
        double (*multiply_add)(int64_t rounds) nogil
        float (*read)(const float* values, Py_ssize_t count) nogil
        const Bf16Kernels* bf16
        bint follows_streams

    const Kernels* supported_kernels(int index)
    bint may_use(const Bf16Kernels*)


cdef const Kernels* kernels_for(isa) except NULL
cdef const Bf16Kernels* bf16_kernels(const Kernels* kernels) noexcept
