"""Files are found, and read alike, however they were named, packed and saved."""

import io
import zipfile

import pytest

from attnladder.tutorials.grader.submissions import (
    NoFile,
    SeveralFiles,
    each_submission,
    one_submission,
)

WANTED = "online_softmax.py"
ALL = [WANTED, "fp8_attention.py"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def text_of(submission):
    try:
        return submission.find(WANTED, ALL).text()
    except NoFile as reason:
        return str(reason)


@pytest.mark.parametrize(
    "files",
    [
        {"Online Softmax (2).PY": "mine", "notes.md": ""},
        {"online_softmax.py.txt": "mine"},
        {"Übung 2/my work/online-softmax_final.py": "mine"},
        {"hw2.py": "mine", "fp8_attention.py": ""},
        {WANTED: "mine", f"old/{WANTED}": "", f"test_{WANTED}": ""},
        {f"hw/{WANTED}": "mine", f"hw/test_{WANTED}": "", f"hw/old/{WANTED}": ""},
        {
            f"a/{WANTED}": "mine",
            f".ipynb_checkpoints/{WANTED}": "",
            f"v/site-packages/{WANTED}": "",
        },
        {"hw.zip": zipped({f"hw/{WANTED}": "mine", f"__MACOSX/hw/._{WANTED}": ""})},
    ],
)
def test_the_file_is_found(tmp_path, files):
    assert text_of(one_submission(write(tmp_path, files))) == "mine"


@pytest.mark.parametrize(
    ("saved", "read"),
    [
        ("\ufeffa = 1  # é\r\nb = 2\r\n".encode(), "a = 1  # é\nb = 2\n"),
        (b"a = 1\rb = 2", "a = 1\nb = 2"),
        ("a = 1  # é\n".encode("cp1252"), "a = 1  # \ufffd\n"),
        ("a = 1".encode("utf-16"), f"{WANTED} is UTF-16, or is not text: save it as UTF-8"),
        (b"#" * (1 << 21), f"{WANTED} is over 1 MiB, which is the limit"),
        (b"\xef\xbb\xbf\r\n", f"{WANTED} is empty"),
        (
            b'{"cells": [], "nbformat": 4}',
            f"{WANTED} is a notebook: hand in the starter, filled in",
        ),
    ],
    ids=["bom-crlf", "cr", "cp1252", "utf-16", "huge", "empty", "notebook"],
)
def test_the_text_is_read(tmp_path, saved, read):
    assert text_of(one_submission(write(tmp_path, {WANTED: saved}) / WANTED)) == read


def test_it_does_not_guess_between_two_files(tmp_path):
    submission = one_submission(write(tmp_path, {f"a/{WANTED}": "", f"b/{WANTED}": ""}))
    with pytest.raises(SeveralFiles, match=f"a/{WANTED}, b/{WANTED}"):
        submission.find(WANTED, ALL)


def test_a_link_to_other_work_is_not_followed(tmp_path):
    write(tmp_path, {f"ana/{WANTED}": "ana's", "bo/notes.txt": ""})
    (tmp_path / "bo" / WANTED).symlink_to(tmp_path / "ana" / WANTED)
    missing = f"{WANTED} is missing; the submission holds notes.txt"
    assert text_of(one_submission(tmp_path / "bo")) == missing


CLASS = {
    "Zoe\u0308 Ng_42_assignsubmission_file/online_softmax.py": "moodle",
    "leeana_LATE_17_9001_online_softmax-1.py": "canvas",
    "leeana_LATE_17_9002_fp8_attention.py": "",
    "leeana_18_9003_hw2.py": "a namesake",
    "HW2_bo_attempt_2026-01-02-10-00-00_online_softmax.py": "blackboard",
    "HW2_bo_attempt_2026-01-02-10-00-00.txt": "",
    "王 - online_softmax.py": "by hand",
    "王 - fp8_attention.py": "",
    "cy.zip": zipped({f"cy/{WANTED}": "zipped"}),
    "di.zip": b"PK, but cut short",
    "ed/report.pdf": "",
    ".DS_Store": "",
}


@pytest.mark.parametrize("packed", [False, True])
def test_a_class_is_split_by_owner(tmp_path, packed):
    wrapped = {f"Homework 2/{name}": content for name, content in CLASS.items()}
    path = (
        write(tmp_path, {"all.zip": zipped(wrapped)}) / "all.zip"
        if packed
        else write(tmp_path, CLASS)
    )
    assert {each.name: text_of(each) for each in each_submission(path, ALL)} == {
        "Zoë Ng_42_assignsubmission_file": "moodle",
        "leeana_17": "canvas",
        "leeana_18": "a namesake",
        "HW2_bo": "blackboard",
        "王": "by hand",
        "cy": "zipped",
        "di": f"{WANTED} is missing; the submission holds di.zip",
        "ed": f"{WANTED} is missing; the submission holds report.pdf",
    }


def graded_texts(folder, files):
    return {each.name: text_of(each) for each in each_submission(write(folder, files), ALL)}


FIRST, SECOND = "2026-01-02-10-00-00", "2026-01-03-09-00-00"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(
            {
                f"Lab_2_1001_attempt_{FIRST}.txt": "",
                f"Lab_2_1001_attempt_{FIRST}_{WANTED}": "a",
                f"Lab_2_1002_attempt_{FIRST}_hw_attempt_3.py": "b",
            },
            {"Lab_2_1001": "a", "Lab_2_1002": "b"},
            id="blackboard, with numbers for names",
        ),
        pytest.param(
            {
                f"Online Softmax_a_attempt_{FIRST}_{WANTED}": "old",
                f"Online Softmax_a_attempt_{SECOND}_{WANTED}": "new",
                f"Online Softmax_b_attempt_{FIRST}_hw.py": "only",
                f"Online Softmax_b_attempt_{SECOND}_fp8_attention.py": "",
            },
            {"Online Softmax_a": "new", "Online Softmax_b": "only"},
            id="blackboard, with two attempts",
        ),
        pytest.param(
            {
                f"a_1_assignsubmission_file_/{WANTED}": "a",
                "a_1_assignsubmission_onlinetext_/onlinetext.html": "",
                f"a_2_assignsubmission_file/{WANTED}": "a namesake",
                "b_3_assignsubmission_onlinetext/onlinetext.html": "",
                f"c_4_assignsubmission_file_{WANTED}": "c",
                "c_4_assignsubmission_onlinetext_onlinetext.html": "",
            },
            {
                "a_1_assignsubmission_file_": "a",
                "a_2_assignsubmission_file": "a namesake",
                "b_3": f"{WANTED} is missing; the submission holds onlinetext.html",
                "c_4": "c",
            },
            id="moodle",
        ),
        pytest.param(
            {"submission_metadata.yml": "", f"submission_11/{WANTED}": "a"},
            {"submission_11": "a"},
            id="gradescope",
        ),
        pytest.param(
            {
                f"a_1_901_{WANTED}": "a",
                f"a_1_902_test_{WANTED}": "",
                "a_1_text.html": "",
                f"b_LATE_2_903_{WANTED}": "b",
            },
            {"a_1": "a", "b_2": "b"},
            id="canvas",
        ),
        pytest.param(
            {f"lab_2_11_x/{WANTED}": "a", f"lab_2_12_x/{WANTED}": "b"},
            {"lab_2_11_x": "a", "lab_2_12_x": "b"},
            id="folders that look like canvas",
        ),
    ],
)
@pytest.mark.parametrize("wrapping", ["", "export/", "downloads/export/"])
def test_an_export_gives_one_submission_a_student(tmp_path, files, expected, wrapping):
    assert graded_texts(tmp_path, {wrapping + name: files[name] for name in files}) == expected


def test_a_browsers_numbers_are_nobodys_name(tmp_path):
    files = {"online_softmax (1).py": "a", "fp8_attention (1).py": ""}
    assert list(graded_texts(tmp_path, files)) == ["fp8_attention (1)", "online_softmax (1)"]


def test_a_class_of_one_keeps_its_name(tmp_path):
    assert graded_texts(tmp_path, {f"a/hw/{WANTED}": "a", "a/hw/notes.md": ""}) == {"a": "a"}


@pytest.mark.parametrize(
    "names",
    [
        [f"lab_2_1001_{WANTED}", f"lab_2_1002_{WANTED}", f"c/{WANTED}"],
        [f"Lab_2_1001_poging_{FIRST}_{WANTED}", f"Lab_2_1002_poging_{FIRST}_{WANTED}"],
        ["lab_2_1001_a.py", "lab_2_1002_b.py"],
        [f"lee - {WANTED}", "online_softmax - lee.py"],
        [f"lee/{WANTED}", f"lee - {WANTED}"],
        [f"a\1/{WANTED}", "a\2/fp8_attention.py"],
        [f"a_1/{WANTED}", "a_1_901_fp8_attention.py"],
        [f"export/a_1_901_{WANTED}", f"export/b_2_902_{WANTED}", "grades.csv"],
        [f"monday/submission_1/{WANTED}", f"monday/submission_2/{WANTED}", f"c/{WANTED}"],
    ],
)
def test_two_students_are_never_merged(tmp_path, names):
    with pytest.raises(ValueError, match=r"cannot tell the students .* (several|both .* and .*)\."):
        graded_texts(tmp_path, dict.fromkeys(names, "work"))
