"""The rungs on `mma.sync`, for sm_80 and later."""
