"""How learning platforms name each student's files when they export a class."""

import re
from typing import NamedTuple

# What an export holds beside the students' work: Gradescope's records, and Brightspace's index.
METADATA = ("submission_metadata.yml", "submission_metadata.csv", "index.html")

# The most distinctive come first, since Canvas's pattern also fits "Lab_2_1234_attempt_...".
_PREFIXES = {
    # title_user_attempt_2026-01-02-10-00-00_
    "Blackboard": r"(.+?)_attempt_\d{4}(?:-\d\d)+_?",
    # name_id_assignsubmission_file_, and a second one that ends in onlinetext
    "Moodle": r"(.+?)_(\d+)_assignsubmission_(?:[a-z]+_?)?",
    "Gradescope": r"(submission_\d+)$",
    # name_LATE_user_file_, or name_user_text.html for what was typed in
    "Canvas": r"(.+?)_(?:(?:LATE|late)_)?(\d+)_(?:\d+_|(?=(?:text|link)\.html$))",
}


class Label(NamedTuple):
    """What a platform has put before the name that a student gave a file."""

    platform: str
    owner: str
    prefix: str


def label_of(name: str) -> Label | None:
    """For "leeana_17_9001_hw.py", Canvas's owner "leeana_17" and the prefix "leeana_17_9001_"."""
    for platform, pattern in _PREFIXES.items():
        if found := re.match(pattern, name):
            return Label(platform, "_".join(found.groups()), found[0])
    return None
