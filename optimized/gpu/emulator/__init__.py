"""Runs a CUDA or HIP kernel's own source on the host, one fiber for each thread."""
