"""MLIR: `syntax` reads it into `ssa`, `passes` rewrite it, and `interpreter` runs it."""
