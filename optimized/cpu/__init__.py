"""The CPU rungs: `cython-scalar`, `cython-tiled` and `cpu`."""
