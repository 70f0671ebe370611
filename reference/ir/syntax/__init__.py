"""From text to `ssa`: tokens, then types and attributes, then operations."""
