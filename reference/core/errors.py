"""The errors that attnladder raises on purpose.

Catch these, and never a bare `ValueError` or `TypeError`: NumPy and Python raise those for our own
bugs too, and a bug should end in a traceback.
"""


class AttnladderError(Exception):
    """Something that the caller can put right. The message says what."""


class ArgumentError(AttnladderError, ValueError):
    """An argument has a wrong value or shape, or is too large."""


class ArgumentTypeError(AttnladderError, TypeError):
    """An argument has a wrong type or dtype."""


class RefusalError(AttnladderError, ValueError):
    """The call is valid, but the rung or the adapter that was asked cannot take it."""
