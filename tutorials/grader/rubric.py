"""What an assignment is to the grader, and how one file is taken through it."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from attnladder.tutorials.grader.results import AssignmentResult, PartResult
from attnladder.tutorials.grader.student import Allowance, Student, Suspect, Unavailable, Wrong


@dataclass(frozen=True)
class Part:
    check: Callable[[Student, int], str]
    """`(student, seed)`. It raises `Wrong`, or says what it found."""
    points: int  # all or none

    @property
    def name(self) -> str:
        return self.check.__name__


@dataclass(frozen=True)
class Assignment:
    file: str
    parts: tuple[Part, ...]
    why_unavailable: Callable[[], str | None] = lambda: None
    driver: Path | None = None  # source that is compiled after the student's
    is_triton: bool = False

    @property
    def name(self) -> str:
        return Path(self.file).stem

    def grade(self, file: str, source: str, seed: int, allowance: Allowance) -> AssignmentResult:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            copy = Path(folder, self.file).resolve()
            if self.driver:
                source += f'\n#line 1 "{self.driver.name}"\n{self.driver.read_text("utf-8")}'
            copy.write_text(source, "utf-8")
            student = Student(copy, allowance, is_triton=self.is_triton)
            try:
                parts = [self._grade_part(part, student, seed) for part in self.parts]
            finally:
                student.stop()
        return AssignmentResult(self.name, file, parts)

    def forfeit(self, reason: str) -> AssignmentResult:
        """The result where there is no file to grade."""
        parts = [PartResult(part.name, 0, part.points, reason) for part in self.parts]
        return AssignmentResult(self.name, None, parts)

    def _grade_part(self, part: Part, student: Student, seed: int) -> PartResult:
        student.begin_part()
        try:
            if reason := self.why_unavailable():
                raise Unavailable(reason)
            return PartResult(part.name, part.points, part.points, part.check(student, seed))
        except Suspect:
            return self._grade_part(part, student, seed)
        except Wrong as wrong:
            feedback = _printable(str(wrong))
            if printed := student.printed.decode(errors="replace").strip():
                feedback += f"\nthe last that it printed:\n{_printable(printed)}"
            return PartResult(part.name, 0, part.points, feedback)
        except Unavailable as reason:
            feedback = _printable(f"not graded here: {reason}")
            return PartResult(part.name, None, part.points, feedback)
        except Exception as error:  # one odd result must not end the grading of a class
            feedback = f"not graded here: the grader failed with {error!r}"
            return PartResult(part.name, None, part.points, _printable(feedback))


def _printable(text: str, longest: int = 2500) -> str:
    """Feedback quotes the student's own text, which must not be able to drive a terminal."""
    text = re.sub(r"[^\n\t]", lambda found: found[0] if found[0].isprintable() else "?", text)
    return text if len(text) <= longest else f"{text[:longest]} ..."
