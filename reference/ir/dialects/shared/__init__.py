"""Ops, and parts of ops, that several dialects have in common."""
