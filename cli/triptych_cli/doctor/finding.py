"""One line of the doctor's report."""

from enum import Enum, auto


class Verdict(Enum):
    """The outcome of one check."""

    OK = auto()
    WARN = auto()  # it works, but slowly or only in part
    FAIL = auto()


Finding = tuple[Verdict, str]
