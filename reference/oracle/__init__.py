"""The oracle: is this attention kernel right, and if not, what is its mistake?

To judge one result, as `assert_attention_close`, `assert_gradients_close` and `climb` do:

    bound.py           how far rounding can move each element of a right result; read it first
    gradient_bound.py  the same for the backward pass
    compare.py         whether each element is within its bound
    long_rows.py       a test of a whole row, where the bounds of its elements are too wide
    verdict.py         pass, fail or undetermined

To judge a kernel, as `check` does, in the order of the work, which is in `run.py`:

    contract.py        what the kernel claims: its dtypes, features, precision and limits
    probes/            calls that are chosen to expose bugs, and are fitted to that contract
    case.py            one such call, with its exact answer
    packing.py         the same call with its sequences packed
    strides.py         ways to lay its arrays out in memory
    trial.py           what the kernel did with a case
    diagnosis/         from the failed trials to the smallest failing call, evidence and a name
    mistakes/          the known bugs, whose names those are
    report.py          the findings, with `untested.py`'s sentences on what was not covered

`scoring.py` measures `check` on the known bugs. docs/glossary.md has the words.
"""
