"""A broadcast is a view with stride 0. Work on its stored elements, and it stays small."""

from attnladder.reference.core.formats import Array


def stored(array: Array) -> Array:
    """`array` with each broadcast axis cut to length 1."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
