"""`attnladder grade`: points and feedback for the course's assignments."""

import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from attnladder.cli.common import AsJson, print_json
from attnladder.reference.core.errors import ArgumentError
from attnladder.reference.core.files import descriptor_of, is_stream, replacing, require_writable
from attnladder.tutorials.assignments.rubrics import ASSIGNMENTS
from attnladder.tutorials.grader import results
from attnladder.tutorials.grader.rubric import Assignment
from attnladder.tutorials.grader.student import Allowance
from attnladder.tutorials.grader.submissions import (
    NoFile,
    SeveralFiles,
    Submission,
    each_submission,
    one_submission,
)

_FILES = [assignment.file for assignment in ASSIGNMENTS.values()]


def grade(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="One student's file, folder or zip.")
    ],
    assignment: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help=f"What is due, with commas between: {', '.join(ASSIGNMENTS)}. "
            "Default: those that have a file.",
        ),
    ] = None,
    each: Annotated[
        bool, typer.Option("--each", help="PATH holds a whole class's submissions.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, help="Draws the inputs. No result shows it.")] = 0,
    timeout: Annotated[
        int, typer.Option(min=1, help="The seconds that one part's calls may take.")
    ] = 60,
    memory: Annotated[
        int, typer.Option(min=256, help="The MiB that a student's process may use.")
    ] = 2048,
    csv: Annotated[
        Path | None, typer.Option(help="Write a row for each submission to this .csv.")
    ] = None,
    gradescope: Annotated[
        Path | None, typer.Option(help="Write Gradescope's results to this .json.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Grade the course's assignments. Students' code runs with your rights: it is no sandbox.

    The exit status is 0 for full marks, 1 for less, and 2 if something could not be graded.
    """
    if importlib.util.find_spec("psutil") is None:
        raise ArgumentError("grading needs psutil: pip install 'attnladder[course]'")
    if not path.exists():
        raise ArgumentError(f"there is no file or folder {path}")
    if gradescope and (each or not assignment):
        raise ArgumentError("--gradescope is for one submission, and needs --assignment")
    _check_target("--csv", csv, ".csv")
    _check_target("--gradescope", gradescope, ".json")

    submissions = each_submission(path, _FILES) if each else [one_submission(path)]
    if not submissions:
        raise ArgumentError(f"{path} holds no submissions")
    due = _named(assignment) if assignment else _submitted(submissions, path)
    if not each and not gradescope:
        _refuse_a_class(submissions[0], due)

    # Standard output is kept clear for whatever a program is to read from it.
    is_taken = as_json or any(descriptor_of(target) == 1 for target in (csv, gradescope) if target)
    graded = []
    for submission in submissions:
        graded.append(result := _grade(submission, due, seed, Allowance(timeout, memory)))
        if each or not as_json:
            text = results.as_line(result) if each else results.as_text(result)
            print(text, file=sys.stderr if is_taken else sys.stdout, flush=True)
    if as_json:
        print_json(results.as_json(graded))
    if csv:
        with replacing(csv) as draft:
            draft.write_bytes(results.as_csv(graded))

    parts = [part for result in graded for part in result.parts]
    if reasons := dict.fromkeys(part.feedback for part in parts if part.score is None):
        unwritten = f"; {gradescope} was not written" if gradescope else ""
        raise ArgumentError(f"some parts were {'; '.join(reasons)}{unwritten}")
    if gradescope:
        with replacing(gradescope) as draft:
            draft.write_text(json.dumps(results.as_gradescope(graded[0]), indent=2), "utf-8")
    if not all(part.score for part in parts):
        raise typer.Exit(1)


def _check_target(option: str, target: Path | None, suffix: str) -> None:
    """Before the grading, which may be long. The suffix guards against overwriting a submission."""
    if target is None or is_stream(target):
        return
    if target.suffix.lower() != suffix or target.is_dir():
        raise ArgumentError(f"{option} is {target}; it must be a {suffix} file")
    if not target.parent.is_dir():
        raise ArgumentError(f"{option} is {target}, but there is no folder {target.parent}")
    require_writable(target)


def _named(groups: Sequence[str]) -> list[Assignment]:
    names = [Path(name.strip()).stem for group in groups for name in group.split(",")]
    for name in names:
        if name not in ASSIGNMENTS:
            choices = ", ".join(ASSIGNMENTS)
            raise ArgumentError(f"there is no assignment {name!r}; choose from {choices}")
    return [assignment for name, assignment in ASSIGNMENTS.items() if name in names]


def _submitted(submissions: Sequence[Submission], path: Path) -> list[Assignment]:
    files = [file for submission in submissions for file in submission.files]
    due = [a for a in ASSIGNMENTS.values() if any(file.is_named_for(a.file) for file in files)]
    if not due:
        raise ArgumentError(
            f"{path} has none of {', '.join(_FILES)}. Notebooks and handouts are not graded. "
            "If the work is in a file of another name, say what it is with --assignment"
        )
    return due


def _refuse_a_class(submission: Submission, due: Sequence[Assignment]) -> None:
    for assignment in due:
        try:
            submission.find(assignment.file, _FILES)
        except SeveralFiles as several:
            raise ArgumentError(f"{several}. Name one, or for a whole class add --each") from None
        except NoFile:
            continue


def _grade(
    submission: Submission, due: Sequence[Assignment], seed: int, allowance: Allowance
) -> results.Result:
    graded = []
    for assignment in due:
        try:
            file = submission.find(assignment.file, _FILES)
            graded.append(assignment.grade(str(file.path), file.text(), seed, allowance))
        except NoFile as reason:
            graded.append(assignment.forfeit(str(reason)))
    return results.Result(submission.name, graded)
