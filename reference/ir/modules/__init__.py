"""Whole files. `reader` goes from text to one function, and `module_printer` goes back."""
