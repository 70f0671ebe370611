"""What the tests of the GPU rungs share: compilers, a stand-in for CuPy, and device checks."""
