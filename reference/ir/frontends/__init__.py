"""Reading what JAX, PyTorch and ONNX export. Their ops become `linalg` as the file is read.

So the interpreter, lifting and the passes know none of the three, and `opt` prints upstream MLIR.

    arrays/       a small library like NumPy, whose functions write ops in place of computing
    signatures    `Rule`: one op's meaning, as a Python function that calls that library
    stablehlo/    the rules of each dialect, and its spelling
    torch/
    onnx/
    translation   walks a function, and applies the rule of each op
"""
