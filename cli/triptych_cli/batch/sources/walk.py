"""Finds the files under a folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

# What operating systems and editors leave in folders, besides names that begin with a dot.
JUNK_NAMES = {"__macosx", "$recycle.bin", "@eadir", "desktop.ini", "icon\r", "thumbs.db"}
JUNK_PREFIXES = (".", "~$")


def walk(root: Path, may_follow: Callable[[str], bool]) -> Iterator[str]:
    """Yield the paths of what is not a folder, and of any folder that cannot be listed.

    They come in no order, since sorting would hold every name. A link is followed if
    `may_follow` says so, unless it leads back to a folder on the way to it.
    """
    pending = [(str(root), [root.resolve()])]
    while pending:
        folder, way = pending.pop()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith(JUNK_PREFIXES) or entry.name.lower() in JUNK_NAMES:
                        continue
                    if entry.is_symlink() and not may_follow(entry.path):
                        continue
                    if not _is_folder(entry):
                        yield entry.path
                        continue
                    target = Path(entry.path).resolve()
                    if not any(each.is_relative_to(target) for each in way):
                        pending.append((entry.path, [*way, target]))
        except OSError:
            yield folder  # opening it will name the cause


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
