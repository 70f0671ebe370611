"""What attention means, in NumPy and ml_dtypes alone. Nothing here imports compiled code."""
