"""A small library like NumPy. Its functions compute nothing: each writes the ops that would.

`tracer` has the sizes, `traced` the tensors and their arithmetic, `rearranging` the views,
`lookups` gathers and scatters, `reducing` sums and products, and `layers` whole layers.
"""
