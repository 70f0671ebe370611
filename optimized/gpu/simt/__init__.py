"""The rung `gpu-simt`, for CUDA and for HIP."""
