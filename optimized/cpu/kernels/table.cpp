// One instruction set's table. CMake compiles this file once for each, and names it by ISA.
#include "backward.hpp"
#include "ceilings.hpp"
#include "decode.hpp"
#include "prefill.hpp"

extern const Kernels ISA_TABLE = {
    ISA_NAME,
    LANES,
    prefill::WIDTH,
    {prefill::pack, prefill::scores, prefill::add_bias, prefill::accumulate, prefill::unpack},
    {decode::pack, decode::scores, decode::add_bias, decode::accumulate, decode::unpack},
    {backward::delta, backward::softmax, backward::cap, backward::by_rows, backward::add_to_keys,
     backward::flush},
    widen,
    prefill::widen_strips,
    store_row,
    load_bias,
    cap,
    add_alibi,
    hide,
    softmax,
    multiply_add,
    read,
    nullptr,
    false,
};
