"""What any op is: its `definition`, and the `full_interpreter` that runs it."""
