"""The rungs on `wgmma`, for sm_90."""
