"""Judging somebody else's compiler.

`yardstick` says whether results are a module's, `explaining` what mistake would give wrong ones,
and `bisecting` after which pass of an IR dump they change. `dumps` reads such a dump.
"""
