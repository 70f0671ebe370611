"""The calls that a kernel is put through."""
