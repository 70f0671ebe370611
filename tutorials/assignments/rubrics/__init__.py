"""How each assignment is graded, in the order of the course."""

from attnladder.tutorials.assignments.rubrics import (
    capstone,
    fp8_attention,
    interpreter_ops,
    mma_attention,
    online_softmax,
    paged_serving,
    ring_attention,
    shared_memory,
    tiled_backward,
    tiled_cython,
    triton_attention,
    virtual_mfma,
)

ASSIGNMENTS = {
    rubric.ASSIGNMENT.name: rubric.ASSIGNMENT
    for rubric in (
        interpreter_ops,
        online_softmax,
        tiled_cython,
        fp8_attention,
        shared_memory,
        virtual_mfma,
        mma_attention,
        tiled_backward,
        triton_attention,
        paged_serving,
        ring_attention,
        capstone,
    )
}
