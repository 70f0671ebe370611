"""What the tests of the GPU rungs' backward passes share, in the emulator and on a device."""

import warnings
from dataclasses import replace

import numpy as np

import attnladder as al
from attnladder.optimized.gpu.plans import GPU_RUNGS
from attnladder.reference.core.formats import BF16, F16
from attnladder.reference.problem import Problem
from support.cases import normal, restrided
from support.training import training_case


def fitted_training_case(rung, seed):
    """`training_case`, in a format and with head sizes that the rung takes."""
    arrays, options, extras = training_case(seed)
    if rung == "gpu-simt":
        return arrays, options, extras
    rng = np.random.default_rng(seed)
    options.pop("out_dtype", None)
    if rung == "hip-mfma":
        arrays = [normal(rng, (*array.shape[:3], 64)) for array in arrays]
    dtype = BF16 if rung == "cuda-mma" and seed % 2 else F16
    return [restrided(rng, array.astype(dtype)) for array in arrays], options, extras


def assert_gradients_are_right(rung, arrays, options, extras):
    """After the forward pass of `cpu`, which spares the emulator a build."""
    out, lse = al.attention(*arrays[1:], return_lse=True, **options)
    gradients = al.attention_backward(*arrays, out, lse, rung=rung, **options, **extras)
    forward = GPU_RUNGS[rung].precision(Problem(*arrays[1:], **options))
    precision = replace(forward, output=None)  # each gradient has the format of its operand
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", al.UndeterminedWarning)  # some gradients are all but 0
        al.assert_gradients_close(gradients, *arrays, precision=precision, **options, **extras)
