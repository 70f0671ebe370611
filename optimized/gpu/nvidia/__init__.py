"""The rungs for NVIDIA's tensor cores, and what they share."""
