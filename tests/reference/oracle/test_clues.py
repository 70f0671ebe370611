"""What is said of a failure that no known mistake explains."""

import numpy as np

import attnladder as al
from attnladder.reference.oracle.case import Case
from attnladder.reference.oracle.diagnosis.clues import read_back, where_wrong
from attnladder.reference.oracle.trial import Subject
from support.cases import qkv


def scaled_by(factor):
    def kernel(*arrays, **options):
        return al.attention(*arrays, **options) * np.float32(factor)

    return Subject(kernel, np.asarray, np.asarray)


def test_weights_are_told_without_the_descale_of_v():
    case = Case("descaled", *qkv(), options={"v_descale": np.full((1, 2), 3.0)})
    (clue,) = read_back(scaled_by(0.5), case)
    assert clue.endswith("add up to 0.5, not 1")


def test_a_factor_close_to_1_is_not_shown_as_1():
    trial = scaled_by(1.0002).try_on(Case("plain", *qkv(), options={}))
    assert "where it is wrong, out is 1.0002 times what it should be" in where_wrong(trial)
