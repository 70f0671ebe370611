"""The parts of `lift_attention`, in the order in which they work.

- `inlining` replaces calls by their callees' ops.
- `graph` turns every dialect's ops into `nodes` that have only a role, and `regions` does the same
  inside a `linalg.generic` or a score region.
- `tracing` follows a node back through whatever only moves data.
- `softmax` recognises the softmax, from the product with V backwards, and `statistics` its lse.
- `scores` follows the logits back to the product of Q and K.
- `masks` explains conditions as edges of a band, by way of `sums`.
- `fusion` writes the fused op. `products` and `iree_ops` drive all this.
"""
