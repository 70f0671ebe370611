"""Rewrites of a function that keep its meaning."""
