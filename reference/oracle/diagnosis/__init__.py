"""From the probes that failed to a finding for each cause.

The evidence comes from experiments on the kernel, and needs no list of mistakes:

    variants.py     calls that differ from a failing one in one respect
    experiments.py  running those, within an allowance
    shrink.py       the smallest call that still fails
    clues.py        what that call needs in order to fail, and where its result is wrong
    weights.py      which keys are dropped, counted twice or misweighted
    gradients.py    the same for a backward pass

A name or a hint comes on top of that, and only if it predicts what the kernel does:

    hypotheses.py   the library's mistakes
    rounding.py     the presets of precision

`diagnose.py` puts the steps in order.
"""
