"""Lifting: finding attention among a function's ops, and replacing it with one fused op.

The search runs backwards. It starts at each product of matrices, and asks whether one operand is a
softmax over the summed axis, and whether that softmax's input comes from another product:

    out = probs @ V  <--  probs = softmax(logits)  <--  scale, cap, bias, mask  <--  Q @ K

`lift_attention` is the driver. Its parts, in the order in which they work:

- `inlining` replaces each call with the ops of its callee, and tidies score regions.
- `node_graph` turns the ops of every dialect into `nodes`, which have only a role, such as "add".
  `regions` does the same for the scalar ops inside a `linalg.generic` or a score region.
- `tracing` follows a node back through the ops that only move its elements. Its header explains
  the layouts, such as "b/4 n d", in which the other files speak.
- `products` matches the picture above, and `iree_ops` matches an op that IREE has fused already.
- `softmax` recognises the softmax and its sink, and `statistics` other uses of its max or sum.
- `guards` sees through what keeps NaN out of a softmax.
- `score_steps` names each step between the product of Q and K and the softmax.
- `masks` explains a mask as edges of the band of visible keys, with the algebra in `sums`.
- `fusion` writes the fused op.
- `swallowed` warns, at run time, of rows that the module's own rounding changes.
"""
