"""Which lane of a wave holds which element of a matrix instruction's operands."""
