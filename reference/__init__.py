"""What attention means, in NumPy and ml_dtypes alone. Nothing here imports compiled code.

Read `naive.py`, `naive_online.py`, `problem.py`, `exact.py`, `online.py` and `backward.py`, in
that order.
"""
