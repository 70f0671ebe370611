"""A function's arguments: `binding` checks given ones, and `random_inputs` draws them."""
