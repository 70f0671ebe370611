"""The oracle: is this attention kernel right, and if not, what is its mistake?

contract -> probes -> cases -> kernel -> trials -> diagnosis -> shrunk case -> report

`run.py` holds that line of work. `attnladder.check` is its public face.
"""
