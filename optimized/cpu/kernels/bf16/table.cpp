// The two tables for bf16. dispatch.cpp adds each to a table of 16 lanes.
#include "amx.hpp"

extern const Bf16Kernels PAIRS_TABLE = {
    {pairs::pack, pairs::scores, prefill::add_bias, prefill::accumulate, prefill::unpack},
    pairs::arrange_k,
    nullptr,
};

extern const Bf16Kernels AMX_TABLE = {
    {pairs::pack, amx::scores, prefill::add_bias, amx::accumulate, prefill::unpack},
    pairs::arrange_k,
    amx::arrange_v,
};
