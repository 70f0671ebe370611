"""Rewrites of a function that keep its meaning. `pipeline` has the table of them.

In a compiler's order: `lift-attention`, which is in `../lifting`, then `fuse_broadcast`,
`to_online`, `tile` and `decompose`. Each of those four is a rule that replaces one op, and
`../rewriting` applies it throughout a function. `iree_parts` takes IREE's op apart for the rules.
"""
