"""Running a plan on a real GPU, through CuPy."""
