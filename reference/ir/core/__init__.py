"""The data that stands for IR, and the NumPy steps that the ops share. Start with `ssa`."""
