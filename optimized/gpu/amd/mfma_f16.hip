// Rung `hip-mfma`: both products on AMD's matrix instructions, in f16.
#include "mfma_f16.cuh"
#include "mfma_attention.cuh"
