"""Archives existing output files, so that new results do not overwrite them."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path


def plan_archive(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each existing path to its destination, in `earlier/N` in its own directory.

    N is the lowest number that is unused in all of these directories.
    """
    existing_paths = [path for path in dict.fromkeys(paths) if path.exists()]
    candidates = ({x: x.parent / 'earlier' / str(n) for x in existing_paths} for n in count(1))
    directories = next(group for group in candidates if not any(map(Path.exists, group.values())))
    return {path: directory / path.name for path, directory in directories.items()}


def move_files(destinations: dict[Path, Path]) -> None:
    """Rename each path that still exists. Each rename is atomic, and replaces its destination."""
    for path, destination in destinations.items():
        if path.exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)


def archive_files(paths: Iterable[Path]) -> dict[Path, Path]:
    """Move each existing path to `earlier/N` in its own directory, and return its new path."""
    destinations = plan_archive(paths)
    move_files(destinations)
    return destinations
