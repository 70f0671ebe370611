"""Each rubric passes right answers, and takes the right points from wrong ones."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from attnladder.optimized.gpu.emulator import build
from attnladder.tutorials.assignments import FOLDER, files_to_hand_out
from attnladder.tutorials.assignments.make_starters import starter
from attnladder.tutorials.assignments.rubrics import ASSIGNMENTS
from attnladder.tutorials.grader.student import Allowance
from support import missing
from support.answers import WRONG_ANSWERS, solution

OTHER_ANSWERS = Path(__file__).parent / "other_answers"
EVERY = [
    pytest.param(name, marks=[] if name == "online_softmax" else pytest.mark.slow)
    for name in ASSIGNMENTS
]


def lost_by(name, source):
    """The feedback of each part that fails."""
    parts = ASSIGNMENTS[name].grade(name, source, 0, Allowance(120, 2048)).parts
    for part in parts:
        if part.score is None:
            missing(part.feedback)
    assert all(part.score in (0, part.max_score) for part in parts)
    return {part.name: part.feedback for part in parts if not part.score}


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_the_starter_is_the_solution_without_its_answers(name):
    file = ASSIGNMENTS[name].file
    handed_out = files_to_hand_out()[file].decode()
    assert handed_out == starter(FOLDER / "solutions" / file), "run make_starters"
    assert not re.search("solution (begins|ends)", handed_out)


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_the_handout_lists_the_rubric_and_its_links_lead_somewhere(name):
    handout = files_to_hand_out()[f"{name}.md"].decode()
    listed = re.findall(r"(?m)^\| `(\w+)` \| (\d+) \|", handout)
    assert listed == [(part.name, str(part.points)) for part in ASSIGNMENTS[name].parts]
    assert sum(part.points for part in ASSIGNMENTS[name].parts) == 10
    prose = re.sub(r"(?s)```.*?```", "", handout)  # Triton's kernel[grid](...) is no link
    for link in re.findall(r"\]\((.*?)\)", prose):
        assert link in files_to_hand_out() or (FOLDER / link).exists(), link


@pytest.mark.parametrize("name", EVERY)
def test_the_solution_gets_full_marks(name):
    assert lost_by(name, solution(name)) == {}


@pytest.mark.parametrize("name", EVERY)
def test_an_answer_in_another_style_gets_full_marks(name):
    assert lost_by(name, (OTHER_ANSWERS / ASSIGNMENTS[name].file).read_text()) == {}


@pytest.mark.parametrize("name", EVERY)
def test_the_starter_gets_nothing(name):
    lost = lost_by(name, files_to_hand_out()[ASSIGNMENTS[name].file].decode())
    assert list(lost) == [part.name for part in ASSIGNMENTS[name].parts]
    assert all(feedback.endswith("is not written yet") for feedback in lost.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mistake"), [(name, each) for name in WRONG_ANSWERS for each in WRONG_ANSWERS[name]]
)
def test_a_wrong_answer_loses_its_parts_and_is_told_why(name, mistake):
    edits, loses = WRONG_ANSWERS[name][mistake]
    lost = lost_by(name, solution(name, edits))
    assert lost.keys() == loses.keys()
    for part, words in loses.items():
        assert words in lost[part]
        assert not re.search("declare|looks as if", lost[part])  # the oracle's words to engineers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("tiled_cython", {"cdef float dot": "cdef float dot dot"}, "tiled_cython.pyx:19:"),
        ("shared_memory", {"WARP = 32;": "WARP = 32"}, "shared_memory.cu:4:"),
    ],
)
def test_a_compiler_s_error_names_the_line(name, edit, words):
    lost = lost_by(name, solution(name, edit))
    assert len(lost) == len(ASSIGNMENTS[name].parts)
    (text,) = set(lost.values())
    assert text.startswith("it does not compile")
    assert words in text


@pytest.mark.slow
def test_without_tracing_the_count_of_bytes_is_left_ungraded(monkeypatch):
    monkeypatch.setattr(build, "why_no_tracing", lambda: "this is a Mac")
    whole = ASSIGNMENTS["virtual_mfma"]
    last_two = replace(whole, parts=whole.parts[-2:])
    graded, traffic = last_two.grade("", solution(whole.name), 0, Allowance(120, 2048)).parts
    assert graded.score == graded.max_score
    assert traffic.score is None
    assert "this is a Mac" in traffic.feedback
