"""MLIR: reading it, running it and rewriting it. Read `interpreter.py` first.

Each folder imports only from those above it in this list.

    core/        the data: ops, values, types and attributes, and the NumPy steps on arrays
    text/        the pieces of MLIR's spelling, to read and to print
    ops/         `OpDefinition`, the record of what an op means, and the full interpreter
    dialects/    a record for every op, in a folder for each family of dialects
    rewriting/   the tools with which a front end or a pass builds new ops
    frontends/   StableHLO, torch and ONNX, whose ops become those of `dialects` as they are read
    modules/     whole files: from text to the function to run, and back
    inputs/      a function's arguments, given or random
    lifting/     finding attention among the ops, and fusing it into one
    passes/      the compiler's steps from that op to FlashAttention's loop
"""
