"""Compiled rungs: the same attention as `reference`, made fast."""
