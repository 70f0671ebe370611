"""Finding students' files, as they and their learning platforms name and pack them."""

import io
import os
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from attnladder.reference.core.errors import ArgumentError

LARGEST_FILE = 1 << 20
DEEPEST = 8  # folders and zips within each other
_NOT_WORK = ("__MACOSX", "__pycache__", "site-packages", "Thumbs.db", "desktop.ini")
# How platforms name the loose files of a class. The groups say whose a file is.
_OWNERS = (
    r"(.+?)_(?:(?:LATE|late)_)?(\d+)_\d+_",  # Canvas: name_user_file_...
    r"(.+)_attempt_\d",  # Blackboard: title_user_attempt_date_...
    r"(.+?)_(\d+)_assignsubmission_",  # Moodle: name_id_assignsubmission_file_...
)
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
        return self.has_suffix(suffix) and _letters(stem) in _letters(self.path.name)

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
        found = [file for file in found if file.path == top / wanted] or found
        if len(found) > 1:
            raise SeveralFiles(f"several files could be {wanted}: {_listed(found)}")
        return found[0]


def one_submission(path: Path) -> Submission:
    """A file, a folder or a zip."""
    return Submission(_name(path.resolve()), _files_of(path))


def each_submission(path: Path, wanted: Sequence[str]) -> list[Submission]:
    """The submissions in a folder or a zip: each a folder, a zip, or one owner's loose files."""
    entries = _entries(path)
    if entries is None:
        raise ArgumentError(f"{path} is not a folder or a zip of submissions")
    inner = _entries(entries[0]) if len(entries) == 1 else None
    if inner and len(inner) > 1 and not any(entry.name in wanted for entry in inner):
        entries = inner  # the whole class is wrapped in one folder
    owned: dict[str, list[File]] = defaultdict(list)
    for entry in entries:
        owned[_owner(entry, wanted)] += _files_of(entry)
    return [Submission(name, owned[name]) for name in sorted(owned, key=str.casefold)]


def _owner(entry: Entry, wanted: Sequence[str]) -> str:
    name = _name(entry)
    if entry.is_dir():
        return name
    for pattern in _OWNERS:
        if found := re.match(pattern, name):
            return "_".join(found.groups())
    stem = PurePosixPath(name).stem
    titles = "|".join(PurePosixPath(file).stem.replace("_", r"[\W_]*") for file in wanted)
    return re.sub(rf"(?i)[\W_]*({titles})[\W_]*", " ", stem).strip() or stem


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
