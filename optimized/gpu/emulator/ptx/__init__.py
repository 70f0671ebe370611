"""A front end that runs PTX, NVIDIA's portable assembly, on the emulator's runtime.

nvcc.py or Triton makes the text. syntax.py parses it, decode.py matches each line with a row of the
table in instructions/, and program.py hands the result to the runtime.
"""
