"""Finding students' files, as they and their learning platforms name and pack them."""

import io
import os
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from attnladder.reference.core.errors import ArgumentError
from attnladder.tutorials.grader.platforms import METADATA, Label, label_of

LARGEST_FILE = 1 << 20
DEEPEST = 8  # folders and zips within each other
_NOT_WORK = ("__MACOSX", "__pycache__", "site-packages", "Thumbs.db", "desktop.ini")
_UNREADABLE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)

Entry = Path | zipfile.Path


class NoFile(Exception):
    """A submission has no usable file for an assignment. The message is for the student."""


class SeveralFiles(NoFile):
    pass


@dataclass(frozen=True)
class File:
    path: PurePosixPath  # within the submission
    entry: Entry
    prefix: str = ""  # what a learning platform has put before the student's own name for it

    @property
    def name(self) -> str:
        return self.path.name.removeprefix(self.prefix)

    def text(self) -> str:
        try:
            with self.entry.open("rb") as stream:
                data = stream.read(LARGEST_FILE + 1)
        except _UNREADABLE as error:
            raise NoFile(f"{self.path} cannot be read: {error}") from None
        if len(data) > LARGEST_FILE:
            raise NoFile(f"{self.path} is over {LARGEST_FILE >> 20} MiB, which is the limit")
        if b"\0" in data:
            raise NoFile(f"{self.path} is UTF-16, or is not text: save it as UTF-8")
        # What is not UTF-8 is harmless in a comment, and anywhere else a compiler gives its line.
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read()
        if not text.strip():
            raise NoFile(f"{self.path} is empty")
        if text.lstrip().startswith("{") and '"nbformat"' in text:
            raise NoFile(f"{self.path} is a notebook: hand in the starter, filled in")
        return text

    def is_named_for(self, wanted: str) -> bool:
        """As in "Lee_Online Softmax (2).py" for "online_softmax.py"."""
        stem, suffix = wanted.split(".")
        return self.has_suffix(suffix) and _letters(stem) in _letters(self.name)

    def has_suffix(self, suffix: str) -> bool:
        return self.path.name.lower().removesuffix(".txt").endswith(f".{suffix}")


@dataclass(frozen=True)
class Submission:
    name: str
    files: list[File]

    def find(self, wanted: str, others: Sequence[str]) -> File:
        """The file for an assignment. `others` are the files of the other assignments."""
        found = [file for file in self.files if file.is_named_for(wanted)]
        if not found:  # then any file of its language, unless that is for something else
            found = [
                file
                for file in self.files
                if file.has_suffix(wanted.split(".")[1]) and not any(map(file.is_named_for, others))
            ]
            found = found if len(found) == 1 else []
        if not found:
            raise NoFile(f"{wanted} is missing; the submission holds {_listed(self.files)}")
        # Just the right name wins, if the others lie beside or below it, as copies and tests do.
        top = PurePosixPath(os.path.commonpath([file.path.parent for file in found]))
        found = [file for file in found if file.path.parent / file.name == top / wanted] or found
        if len(found) > 1:
            raise SeveralFiles(f"several files could be {wanted}: {_listed(found)}")
        return found[0]


def one_submission(path: Path) -> Submission:
    """A file, a folder or a zip."""
    return Submission(_name(path.resolve()), _files_of(path))


def each_submission(path: Path, wanted: Sequence[str]) -> list[Submission]:
    """The submissions in a folder or a zip: each a folder, a zip, or one owner's loose files.

    Where two students might be taken for one, it raises and does not guess.
    """
    entries = _entries(path)
    if entries is None:
        raise ArgumentError(f"{path} is not a folder or a zip of submissions")
    owned: dict[str, list[Entry]] = defaultdict(list)
    for entry in _unwrapped(entries, wanted):
        if entry.name not in METADATA:
            owned[_owner(entry, wanted)].append(entry)
    submissions = []
    for owner, own in owned.items():
        if doubt := _why_not_one_student(own, wanted, is_whole_class=len(owned) == 1):
            raise ArgumentError(
                f"cannot tell the students in {path} apart: {doubt}. Give --each a folder that "
                "holds one export, or one folder for each student"
            )
        submissions.append(_gathered(owner, own))
    return sorted(submissions, key=lambda submission: submission.name.casefold())


def _unwrapped(entries: list[Entry], wanted: Sequence[str]) -> list[Entry]:
    """The class itself, where it is all wrapped in one folder or zip, or in several."""
    inner = entries
    for _ in range(DEEPEST):
        if len(inner) != 1 or _label(inner[0]):
            break
        inner = _entries(inner[0]) or []
    is_class = any(map(_label, inner)) or (
        len(inner) > 1 and not any(entry.name in wanted for entry in inner)
    )
    return inner if is_class else entries


def _label(entry: Entry) -> Label | None:
    label = label_of(_name(entry))
    return None if label and label.platform == "Canvas" and entry.is_dir() else label


def _owner(entry: Entry, wanted: Sequence[str]) -> str:
    if label := _label(entry):
        return label.owner
    if entry.is_dir():
        return _name(entry)
    stem = PurePosixPath(_name(entry)).stem
    titles = "|".join(PurePosixPath(file).stem.replace("_", r"[\W_]*") for file in wanted)
    beside = re.sub(rf"(?i)[\W_]*({titles})[\W_]*", " ", stem).strip()
    # A browser numbers its downloads, as in "online_softmax (2).py", and that is nobody's name.
    return stem if re.fullmatch(r"(\d\d?\))?", beside) else beside


def _why_not_one_student(
    entries: Sequence[Entry], wanted: Sequence[str], is_whole_class: bool
) -> str | None:
    """A reason to doubt that these entries, whose names give one owner, are one student's."""
    labels = [_label(entry) for entry in entries]
    platforms = {label.platform if label else None for label in labels}
    in_doubt = f"{', '.join(map(_name, entries[:4]))} could belong to one student or to several"
    if len(platforms) > 1:
        return in_doubt
    if platforms == {"Canvas"}:
        # Names typed by hand, such as "lab_2_1234_x.py", fit this pattern too. But Canvas never
        # gives one student two files of one name.
        names = [_own_name(entry) for entry in entries]
        repeats = len(set(names)) < len(names)
        return in_doubt if repeats or (is_whole_class and len(names) > 1) else None
    if platforms != {None}:
        return None

    if sum(entry.is_dir() for entry in entries) > 1:
        return in_doubt
    files = [_files_of(entry) for entry in entries]
    for name in wanted:
        answers = [[file for file in each if file.is_named_for(name)] for each in files]
        if sum(map(bool, answers)) > 1:
            return in_doubt
        parts = [part for each in answers for file in each for part in file.path.parts]
        owners = sorted({label.owner for label in map(label_of, parts) if label})
        if len(owners) > 1:
            return f"{_name(entries[0])} holds the work of both {owners[0]} and {owners[1]}"
    return None


def _gathered(owner: str, entries: Sequence[Entry]) -> Submission:
    # Only Blackboard's attempts repeat a name. They are in order of time, so the last one stays.
    latest = {_own_name(entry) or _name(entry): entry for entry in entries}
    files = [
        replace(file, prefix=label.prefix) if (label := _label(entry)) else file
        for entry in latest.values()
        for file in _files_of(entry)
    ]
    # Moodle has a folder for a student's files, which names the submission, and others for text.
    folders = [_name(each) for each in entries if each.is_dir() and "_file" in _name(each)]
    return Submission(folders[0] if folders else owner, files)


def _own_name(entry: Entry) -> str:
    label = _label(entry)
    return _name(entry).removeprefix(label.prefix if label else "")


def _files_of(entry: Entry) -> list[File]:
    is_plain = _entries(entry) is None
    return list(_walk(entry, PurePosixPath(_name(entry) if is_plain else "")))


def _walk(entry: Entry, path: PurePosixPath) -> Iterator[File]:
    entries = _entries(entry)
    if entries is None:
        yield File(path, entry)
    elif len(path.parts) < DEEPEST:
        for each in entries:
            yield from _walk(each, path / _name(each))


def _entries(entry: Entry) -> list[Entry] | None:
    """What a folder or a zip holds. None for anything else, and for what cannot be opened."""
    try:
        if entry.is_file() and entry.name.lower().endswith(".zip"):
            entry = zipfile.Path(entry if isinstance(entry, Path) else entry.open("rb"))
        if not entry.is_dir():
            return None
        inside: list[Entry] = [*entry.iterdir()]
    except _UNREADABLE:
        return None
    return sorted(filter(_may_be_work, inside), key=_name)


def _may_be_work(entry: Entry) -> bool:
    # A link could point at somebody else's work, and reading a pipe would wait for ever.
    if isinstance(entry, Path) and (entry.is_symlink() or not (entry.is_file() or entry.is_dir())):
        return False
    return bool(entry.name) and not entry.name.startswith(".") and entry.name not in _NOT_WORK


def _name(entry: Entry) -> str:
    """macOS stores an accent apart from its letter, and a name may hold any byte."""
    name = unicodedata.normalize("NFC", entry.name)
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in name)


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _listed(files: Sequence[File], most: int = 6) -> str:
    names = ", ".join(str(file.path) for file in files[:most]) or "no files"
    return f"{names} and {len(files) - most} more" if len(files) > most else names
