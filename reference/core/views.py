"""A broadcast is a view with stride 0. Work on its stored elements, and it stays small."""

from attnladder.reference.core.formats import Array


def stored(array: Array) -> Array:
    """`array` with each broadcast axis cut to length 1."""
    cuts = [slice(0, 1) if stride == 0 else slice(None) for stride in array.strides]
    return array[(*cuts, ...)]  # with the `...`, an array of no axes stays an array
